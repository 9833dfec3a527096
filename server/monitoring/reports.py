"""The types in which the rest of the server reports to `Metrics`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...runtime.options import Capacity
from ...runtime.protocol import FinishReason, Load

Outcome = Literal["finished", "aborted", "failed"]
RefusalReason = Literal[
    "queue_full", "shutting_down", "body_too_large", "body_too_complex", "invalid_json", "invalid_request"
]


class ModelFacts(NamedTuple):
    name: str
    engine_pid: int
    capacity: Capacity
    prefix_caching: bool
    max_loras: int | None
    """None if it has no adapters."""


class JobStart(NamedTuple):
    queue_seconds: float
    prompt_tokens: int
    cached_tokens: int


class ChoiceEnd(NamedTuple):
    reason: FinishReason
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    max_tokens: int


class JobEnd(NamedTuple):
    choices: int
    longest_choice: int


@dataclass
class StepStats:
    """What happened in one engine step. Updating a metric takes a lock, so tokens are added up here first."""

    load: Load
    began_at: float
    ended_at: float
    generated_tokens: int = 0
    prefilled_tokens: int = 0
    """The uncached tokens of the prompts that got their first token."""
    starts: list[JobStart] = field(default_factory=list)
    first_token_seconds: list[float] = field(default_factory=list)
    inter_token_seconds: list[float] = field(default_factory=list)
    choice_ends: list[ChoiceEnd] = field(default_factory=list)
    job_ends: list[JobEnd] = field(default_factory=list)
