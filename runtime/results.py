"""What `LLM` returns. These classes are public, and documented in docs/python-api.md."""

from __future__ import annotations

from dataclasses import dataclass, field

from .frontend.deltas import FinishReason, Logprob
from .frontend.request import ToolCall


@dataclass
class Completion:
    """One choice's output or, in a stream, what was added to it."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None
    content: str = ""
    """In a chat reply, the text without its reasoning and tool calls. Otherwise the same as `text`."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True)
class Result:
    prompt_token_ids: list[int]
    choices: list[Completion]

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def outputs(self) -> list[Completion]:
        """vLLM's name for `choices`."""
        return self.choices


@dataclass(frozen=True)
class Embedding:
    prompt_token_ids: list[int]
    embedding: list[float]

    @property
    def outputs(self) -> Embedding:
        """vLLM has the values at `outputs.embedding`."""
        return self


@dataclass(frozen=True)
class Score:
    score: float

    @property
    def outputs(self) -> Score:
        """vLLM has the value at `outputs.score`."""
        return self
