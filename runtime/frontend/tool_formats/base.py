"""What a tool format must provide."""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from typing import Any, Dict, Mapping, Sequence

from ..reply_parser import Expectation, ReplyParser
from ..request import JsonSchema
from .grammar_writer import ANY_TEXT, GrammarWriter

Turn = Dict[str, Any]
"""A message in the form that chat templates take."""


class ToolFormat(ABC):
    """How one family of models marks up its replies. It holds no state, so one instance serves all requests."""

    name: str
    opener: str
    """The marker that starts a call."""
    other_openers: tuple[str, ...] = ()
    """What models write in its place, though they were not taught to."""
    closers: tuple[str, ...] = ()
    """The markers that may follow a call."""
    other_markers: tuple[str, ...] = ()
    stop_marker: str | None = None
    """A control token with which the model asks for its calls' results. Not every checkpoint lists it as an EOS."""
    answer_marker: str | None = None
    """Stands before every answer. A request's grammar that has it was written for the whole reply."""
    reasoning_efforts: tuple[str, ...] | None = None
    """The values of `reasoning_effort` that the models know, where the template would pass on any."""
    thinking_switch = "enable_thinking"
    """The variable with which the family's templates turn reasoning on and off."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opener, *self.other_openers, *self.closers, *self.other_markers)

    def is_mentioned_in(self, template: str) -> bool:
        """Detection for a template that teaches the model a format, but renders no past calls."""
        return self.opener in template

    def parser(self, expected: Expectation) -> ReplyParser:
        """A parser for one choice's reply."""
        return self.call_parser(expected) if expected.tool_names else ReplyParser(expected)

    @abstractmethod
    def call_parser(self, expected: Expectation) -> ReplyParser:
        """A parser for a reply that may call tools."""

    def visible_markers(self, expected: Expectation) -> tuple[str, ...]:
        """The markers that the parser must see. They are decoded even if they are control tokens."""
        return (*expected.reasoning, *(self.markers if expected.tool_names else ()))

    def answer_grammar(self, writer: GrammarWriter, answer: str) -> str:
        """The expression for a reply that makes no call, from that for its content."""
        return answer

    @abstractmethod
    def call_grammar(self, writer: GrammarWriter, name: str, parameters: JsonSchema) -> str:
        """The Lark expression for one call to the tool `name`, without the markers around it."""

    @abstractmethod
    def calls_grammar(self, writer: GrammarWriter, call: str, several: bool, opening: str) -> str:
        """The expression for one or `several` of `call`. `opening` matches up to and including the opener."""

    def text_or_calls_grammar(self, writer: GrammarWriter, call: str, several: bool) -> str:
        """The expression for free text, which becomes constrained if the model starts a call."""
        opening = writer.rule(" | ".join(map(writer.text_through_marker, (self.opener, *self.other_openers))))
        return f"{ANY_TEXT} | {self.calls_grammar(writer, call, several, opening)}"

    @abstractmethod
    def write_call(self, name: str, arguments: Any) -> str:
        """A call as the model would write it, for chat templates that cannot render one."""

    def write_calls(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """The calls of one turn, each of which has a name and arguments."""
        return "\n".join(self.write_call(**function) for function in functions)

    def new_call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def adapt_history(self, turns: list[Turn]) -> list[Turn]:
        """Changes past calls and results to suit this family's chat templates."""
        return turns
