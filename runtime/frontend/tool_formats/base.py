"""What a tool format must provide."""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from typing import Any, Dict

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
    other_markers: tuple[str, ...] = ()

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
        call_markers = (self.opener, *self.other_markers) if expected.tool_names else ()
        return (*expected.reasoning, *call_markers)

    @abstractmethod
    def call_grammar(self, writer: GrammarWriter, name: str, parameters: JsonSchema) -> str:
        """The Lark expression for one call to the tool `name`, without the markers around it."""

    @abstractmethod
    def calls_grammar(self, writer: GrammarWriter, call: str, several: bool, opening: str) -> str:
        """The expression for one or `several` of `call`. `opening` matches up to and including the opener."""

    def text_or_calls_grammar(self, writer: GrammarWriter, call: str, several: bool) -> str:
        """The expression for free text, which becomes constrained if the model starts a call."""
        opening = writer.text_through_marker(self.opener)
        return f"{ANY_TEXT} | {self.calls_grammar(writer, call, several, opening)}"

    @abstractmethod
    def write_call(self, name: str, arguments: Any) -> str:
        """A call as the model would write it, for chat templates that cannot render one."""

    def new_call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def adapt_history(self, turns: list[Turn]) -> list[Turn]:
        """Changes past calls and results to suit this family's chat templates."""
        return turns
