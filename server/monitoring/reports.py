"""The types in which the rest of the server reports to `Metrics`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...runtime.protocol import Load

Outcome = Literal["finished", "aborted", "failed"]
RefusalReason = Literal["queue_full", "shutting_down", "body_too_large", "body_too_complex", "invalid_json"]


class JobStart(NamedTuple):
    queue_seconds: float
    prompt_tokens: int
    cached_tokens: int


@dataclass
class StepStats:
    """What happened in one engine step. Updating a metric takes a lock, so tokens are added up here first."""

    load: Load
    generated_tokens: int = 0
    starts: list[JobStart] = field(default_factory=list)
    first_token_seconds: list[float] = field(default_factory=list)
    inter_token_seconds: list[float] = field(default_factory=list)
