"""Updates and renders the Prometheus metrics, which instruments.py defines."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING

from .reports import Outcome, RefusalReason, StepStats

if TYPE_CHECKING:
    from .instruments import Instruments

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Metrics:
    def __init__(self, engine_pid: int) -> None:
        self._engine_pid = engine_pid
        self._preemptions = 0

    def record_step(self, step: StepStats) -> None:
        instruments, load = self._instruments, step.load
        instruments.running.set(load.running)
        instruments.waiting.set(load.waiting)
        instruments.kv_usage.set(load.kv_cache_usage)
        instruments.step_kv_usage.observe(load.kv_cache_usage)
        instruments.preemptions.inc(load.preemptions - self._preemptions)
        self._preemptions = load.preemptions
        instruments.generated_tokens.inc(step.generated_tokens)
        for start in step.starts:
            instruments.queue_time.observe(start.queue_seconds)
            instruments.prompt_tokens.inc(start.prompt_tokens)
            instruments.cached_tokens.inc(start.cached_tokens)
            instruments.cache_hit_ratio.observe(start.cached_tokens / start.prompt_tokens)
        for seconds in step.first_token_seconds:
            instruments.first_token_time.observe(seconds)
        for seconds in step.inter_token_seconds:
            instruments.inter_token_time.observe(seconds)

    def record_request(self, outcome: Outcome, seconds: float) -> None:
        self._instruments.requests.labels(outcome).inc()
        if outcome == "finished":
            self._instruments.request_time.observe(seconds)

    def record_refusal(self, reason: RefusalReason) -> None:
        self._instruments.refusals.labels(reason).inc()

    def render(self) -> bytes:
        return self._instruments.render()

    @functools.cached_property
    def _instruments(self) -> Instruments:
        """Made on first use, so that start-up does not wait for prometheus_client to load."""
        # Deployments of vLLM often set this. It would move our counters into files that outlive the process.
        for name in ("PROMETHEUS_MULTIPROC_DIR", "prometheus_multiproc_dir"):
            os.environ.pop(name, None)
        from .instruments import Instruments

        return Instruments(self._engine_pid)
