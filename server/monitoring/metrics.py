"""What the server counts. Plain numbers, since some are touched for every token; see exposition.py for the rest."""

from __future__ import annotations

import bisect
from typing import Sequence

_TOKEN_GAPS = (
    0.001,
    0.0025,
    0.005,
    0.0075,
    0.01,
    0.015,
    0.025,
    0.05,
    0.075,
    0.1,
    0.15,
    0.25,
    0.5,
    1,
    2.5,
    10,
)
_WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_SHARES = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1)


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.sum += value


class Metrics:
    def __init__(self) -> None:
        # Every label is there from the start, or a rate would miss its first event.
        self.outcomes = dict.fromkeys(("finished", "aborted", "failed"), 0)
        self.refusals = dict.fromkeys(
            ("queue_full", "shutting_down", "body_too_large", "body_too_complex", "invalid_json"), 0
        )
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.generated_tokens = 0
        self.queue_time = Histogram(_WAITS)
        self.first_token_time = Histogram(_WAITS)
        self.inter_token_time = Histogram(_TOKEN_GAPS)
        self.request_time = Histogram(_WAITS)
        self.cache_hit_ratio = Histogram(_SHARES)
        self.step_kv_usage = Histogram(_SHARES)

    def note_start(self, waited: float, prompt_tokens: int, cached_tokens: int) -> None:
        self.queue_time.observe(waited)
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens
        self.cache_hit_ratio.observe(cached_tokens / prompt_tokens)
