"""What formats share in which each argument stands between tags, and a string has no quotes or escapes."""

from __future__ import annotations

import json
import re
from abc import abstractmethod
from typing import Any, Mapping

from ...errors import RequestError
from ...grammar.builder import literal
from ...grammar.json_schema import CONSTRAINTS
from ..reply_parser import Expectation, ReplyParser, State, partial_marker_length
from ..request import JsonSchema
from .argument_schema import ArgumentSchema
from .base import ToolFormat, Turn
from .call_parser import LONGEST_HEAD, CallParser
from .grammar_writer import GrammarWriter, tool_place
from .history import with_object_arguments
from .tagged_values import ValueReader, as_written

_KEY = r"[^<>\n]{1,128}"


class TaggedFormat(ToolFormat):
    head: re.Pattern[str]
    """Matches what follows the opener, up to the first argument. Its group is the tool's name."""
    key: re.Pattern[str]
    """Matches an argument up to its value. Its group is the argument's name."""
    value_closer: str
    padding = ""
    """Stands on each side of a value, and is no part of it."""
    value_ends: Mapping[str, tuple[str, ...]]
    """The markers that end a value, each with what must follow it. Before anything else it is part of the value."""

    @abstractmethod
    def argument_grammar(self, writer: GrammarWriter, key: str, value: str) -> str:
        """The expression for one argument, from those for its name and for its value with the closer."""

    def call_parser(self, expected: Expectation) -> ReplyParser:
        return TaggedParser(self, expected)

    def adapt_history(self, turns: list[Turn]) -> list[Turn]:
        return with_object_arguments(turns)

    def _arguments_grammar(self, writer: GrammarWriter, name: str, parameters: JsonSchema) -> str:
        whole = ArgumentSchema.of_tool(parameters)
        schema = whole.as_plain_object()
        for keyword in sorted((whole.keywords.keys() - schema.keywords.keys()) & CONSTRAINTS):
            writer.leave_unenforced(tool_place(name), keyword)
        properties = schema.properties
        if not (schema.is_plain_object and all(re.fullmatch(_KEY, key) for key in properties)):
            raise RequestError(
                f"The parameters of {name} cannot be enforced: this model writes arguments one by one, so they "
                "must be a plain list of properties, with no < or > in their names. Nest the rest in one property.",
                "tools",
            )
        if not properties and schema.unlisted:
            value = self._value_grammar(writer, schema.unlisted)
            return f"({self.argument_grammar(writer, f'/{_KEY}/', value)})*"
        arguments = []
        for key, part in properties.items():
            argument = writer.rule(
                self.argument_grammar(writer, literal(key), self._value_grammar(writer, part))
            )
            arguments.append(argument if key in schema.required else f"{argument}?")
        return " ".join(arguments)

    def _value_grammar(self, writer: GrammarWriter, schema: ArgumentSchema) -> str:
        closer = self.padding + self.value_closer
        forms = []
        for one in schema.alternatives():
            lengths = one.lengths if one.keywords else (0, None)
            if lengths:
                forms.append(writer.text_without(self.value_ends, lengths, then=closer))
            elif one.choices:
                forms += [f"{literal(as_written(choice))} {writer.marker(closer)}" for choice in one.choices]
            else:
                forms.append(f"{writer.json(one.standalone())} {writer.marker(closer)}")
        return writer.rule(" | ".join(forms))


class TaggedParser(CallParser):
    """Writes a call's arguments as a JSON object. One that can only be a string streams."""

    _format: TaggedFormat

    def _call(self) -> bool:
        self._extend_lead()
        head = self._format.head.match(self._unread[:LONGEST_HEAD])
        if not head:
            return (self._at_end or len(self._unread) >= LONGEST_HEAD) and self._not_a_call()
        self._take(head.end())
        return self._open_arguments(head[1].strip())

    def _open_arguments(self, name: str) -> bool:
        self._open_call(name)
        self._add_arguments("{")
        self._in_arguments = self._keeps_call
        self._schema = ArgumentSchema.of_tool(self._expected.parameters.get(name, {}))
        self._is_enforced = self._expected.only_calls or name in self._expected.strict_tools
        self._separator = ""
        return self._switch_to(self._argument)

    def _argument(self) -> bool:
        self._unread = self._unread.lstrip()
        if key := self._format.key.match(self._unread[:LONGEST_HEAD]):
            self._take(key.end())
            return self._open_value(key[1].strip())
        if not self._unread.startswith((self._format.opener, *self._format.closers)):
            may_be_cut_off = self._unread[:1] in "<" and len(self._unread) < LONGEST_HEAD
            if may_be_cut_off:
                return False
        self._add_arguments("}")
        self._close_arguments()
        return self._switch_to(self._after_call)

    def _open_value(self, key: str) -> bool:
        schema = self._schema.properties.get(key) or self._schema.unlisted or self._schema.part({})
        reader = ValueReader(schema, self._is_enforced)
        self._add_arguments(f"{self._separator}{json.dumps(key, ensure_ascii=False)}: {reader.opening()}")
        self._separator = ", "

        def skip_padding() -> bool:
            if self._unread.startswith(self._format.padding):
                self._take(len(self._format.padding))
            elif not self._unread:
                return False
            return self._switch_to(self._value(reader))

        return self._switch_to(skip_padding)

    def _value(self, reader: ValueReader) -> State:
        ends, padding = self._format.value_ends, self._format.padding
        spellings = [*(padding + marker for marker in ends), *ends]
        any_end = re.compile(f"(?:{re.escape(padding)})?({'|'.join(map(re.escape, ends))})")

        def read() -> bool:
            end = any_end.search(self._unread)
            if not end:
                held = 0 if self._at_end else partial_marker_length(self._unread, spellings)
                self._add_arguments(reader.add(self._take(len(self._unread) - held)))
                return False
            following = self._unread[end.end() :].lstrip()
            is_undecided = any(follower.startswith(following) for follower in ends[end[1]])
            if not (is_undecided or following.startswith(ends[end[1]])):
                self._add_arguments(reader.add(self._take(end.end())))
                return True
            self._add_arguments(reader.add(self._take(end.start())))
            if is_undecided and following not in ends[end[1]] and not self._at_end:
                return False
            if end[1] == self._format.value_closer:
                self._take_through(end[1])
            self._add_arguments(reader.closing())
            return self._switch_to(self._argument)

        return read


def written_arguments(arguments: Mapping[str, Any], pattern: str) -> str:
    """Each argument, put into `pattern` as its key and value."""
    return "".join(pattern.format(key=key, value=as_written(value)) for key, value in arguments.items())
