"""What the frontend gives back: a stream of deltas. `LLM` and each HTTP protocol translate from these types."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterable, Literal, Sequence, Union

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Logprob:
    token_id: int
    token_bytes: bytes
    logprob: float | None
    """None only for the first token of an echoed prompt."""
    top: tuple[Logprob, ...] = ()
    """The likeliest tokens at this position, best first."""
    text_offset: int = 0


@dataclass
class ReasoningDelta:
    text: str


@dataclass
class ContentDelta:
    text: str


@dataclass
class ToolCallDelta:
    """A call's first delta has its id and name. Later ones only add to its arguments."""

    index: int
    """The call's position among those of its choice."""
    id: str = ""
    name: str = ""
    arguments: str = ""


Part = Union[ReasoningDelta, ContentDelta, ToolCallDelta]


@dataclass
class Delta:
    """What one choice has added since its last delta. A reply that is not streamed has one for each choice."""

    index: int
    text: str = ""
    """The text as the model wrote it, after the prompt if that is echoed."""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None
    stop_string: str | None = None
    """The request's stop string that ended the choice, if one did."""
    parts: Sequence[Part] = ()
    """Chat only: the text, parsed, in the order written. It lags while text could still become a marker."""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    """Those of the completion tokens that are reasoning or its markers."""


def group_parts(parts: Iterable[Part]) -> tuple[str, str, list[ToolCallDelta]]:
    """The reasoning, the content and the calls, for a reply format that keeps no order between them."""
    reasoning = content = ""
    calls = []
    for part in parts:
        if isinstance(part, ContentDelta):
            content += part.text
        elif isinstance(part, ReasoningDelta):
            reasoning += part.text
        else:
            calls.append(part)
    return reasoning, content, calls
