"""Reads GBNF into a tree of expressions for each rule."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from typing import Callable, Iterable, NoReturn, Tuple, Union

MAX_NESTING = 256  # as in llama.cpp
MAX_ELEMENTS = 30_000

Range = Tuple[int, int]
"""From the first to the last, both included."""

_SPACE = re.compile(r"(?:[ \t]+|#[^\r\n]*)*")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*")
_NAME = re.compile(r"[\w-]+")
_RULE_HEAD = re.compile(r"([\w-]+)[ \t]*::=")
_COUNTS = re.compile(r"\{\s*([0-9]{1,9})\s*(,\s*([0-9]{1,9})?\s*)?\}")
_TOKEN_IDS = re.compile(r"<\[([0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*)\]>")
_TOKEN_TEXT = re.compile(r"<[^>]*>")
_CODE_POINT = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n", **{character: character for character in '\\"[]-'}}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_SURROGATES = (0xD800, 0xDFFF)


class GbnfError(ValueError):
    pass


@dataclass(eq=False)
class Text:
    text: str


@dataclass(eq=False)
class CharacterClass:
    ranges: list[Range]


@dataclass(eq=False)
class Token:
    ranges: list[Range]
    negated: bool


@dataclass(eq=False)
class Reference:
    name: str


@dataclass(eq=False)
class Sequence:
    items: list[Expression]


@dataclass(eq=False)
class Choice:
    items: list[Expression]


@dataclass(eq=False)
class Repeat:
    item: Expression
    least: int
    most: int | None


Expression = Union[Text, CharacterClass, Token, Reference, Sequence, Choice, Repeat]
TokenLookup = Callable[[str], Union[int, None]]


def is_gbnf(source: str) -> bool:
    start = _SPACE_AND_LINES.match(source)
    return bool(start and _RULE_HEAD.match(source, start.end()))


def parse(source: str, token_id_of: TokenLookup) -> dict[str, Expression]:
    return _Parser(source, token_id_of).rules()


class _Parser:
    def __init__(self, source: str, token_id_of: TokenLookup) -> None:
        self._source = source
        self._token_id_of = token_id_of
        self._position = 0
        self._element_count = 0
        self._first_uses: dict[str, int] = {}

    def rules(self) -> dict[str, Expression]:
        rules = {}
        self._match(_SPACE_AND_LINES)
        while self._peek():
            head = self._match(_RULE_HEAD) or self._fail("expected a rule, such as name ::=")
            self._match(_SPACE_AND_LINES)
            rules[head[1]] = self._choice(depth=0)
            if self._peek() not in ("", "\r", "\n"):
                self._fail("expected the end of the rule")
            self._match(_SPACE_AND_LINES)
        for name, position in self._first_uses.items():
            if name not in rules:
                self._position = position
                self._fail(f"the rule {name} is not defined")
        if "root" not in rules:
            raise GbnfError("it has no rule named root")
        return rules

    def _choice(self, depth: int) -> Expression:
        items = [self._sequence(depth)]
        while self._accept("|"):
            self._match(_SPACE_AND_LINES)
            items.append(self._sequence(depth))
        return items[0] if len(items) == 1 else Choice(items)

    def _sequence(self, depth: int) -> Expression:
        items: list[Expression] = []
        while True:
            if self._accept("("):
                if depth == MAX_NESTING:
                    self._fail(f"the limit is {MAX_NESTING} levels of parentheses")
                self._match(_SPACE_AND_LINES)
                items.append(self._choice(depth + 1))
                if not self._accept(")"):
                    self._fail("expected )")
            elif items and (counts := self._counts()):
                items[-1] = Repeat(items[-1], *counts) if counts[1] != 0 else Text("")
            elif atom := self._atom():
                items.append(atom)
            elif len(items) > 1:
                return Sequence(items)
            else:
                return items[0] if items else Text("")
            self._element_count += 1
            if self._element_count > MAX_ELEMENTS:
                self._fail(f"the limit is {MAX_ELEMENTS} strings, classes, names, groups and repeats")
            # Outside parentheses, a line break ends the rule.
            self._match(_SPACE_AND_LINES if depth else _SPACE)

    def _counts(self) -> tuple[int, int | None] | None:
        sign = self._peek()
        if sign in _REPEATS:
            self._position += 1
            return _REPEATS[sign]
        if sign != "{":
            return None
        counts = self._match(_COUNTS) or self._fail("expected {m}, {m,} or {m,n}")
        least = int(counts[1])
        if counts[3] is None:
            return least, None if counts[2] else least
        if int(counts[3]) < least:
            self._fail(f"the counts in {counts[0]} are in the wrong order")
        return least, int(counts[3])

    def _atom(self) -> Expression | None:
        if self._accept('"'):
            return self._text()
        if self._accept("["):
            return self._character_class()
        if self._accept("."):
            return CharacterClass(_complement([_SURROGATES]))
        if self._peek() in ("<", "!"):
            return self._token()
        if name := self._match(_NAME):
            self._first_uses.setdefault(name[0], name.start())
            return Reference(name[0])
        return None

    def _text(self) -> Text:
        characters = []
        while not self._accept('"'):
            code = self._character()
            if code > sys.maxunicode or _SURROGATES[0] <= code <= _SURROGATES[1]:
                self._fail(f"U+{code:04X} is not a character")
            characters.append(chr(code))
        return Text("".join(characters))

    def _character_class(self) -> Expression:
        negated = self._accept("^")
        ranges = []
        while not self._accept("]"):
            first = self._character()
            is_range = self._peek(2) != "-]" and self._accept("-")
            ranges.append((first, self._character() if is_range else first))
        if not ranges:
            return Text("")
        excluded = ranges if negated else _complement(ranges)
        return CharacterClass(_complement([*excluded, _SURROGATES]))

    def _character(self) -> int:
        if code_point := self._match(_CODE_POINT):
            return int(code_point[1][1:], 16)
        is_escaped = self._accept("\\")
        character = self._peek() or self._fail("a string or a character class is not closed")
        if is_escaped and character not in _ESCAPES:
            self._fail(f"GBNF has no escape \\{character}")
        self._position += 1
        return ord(_ESCAPES[character] if is_escaped else character)

    def _token(self) -> Token:
        negated = self._accept("!")
        if listed := self._match(_TOKEN_IDS):
            bounds = [item.split("-") for item in listed[1].split(",")]
            return Token([(int(ends[0]), int(ends[-1])) for ends in bounds], negated)
        text = self._match(_TOKEN_TEXT) or self._fail("expected a token, such as <think> or <[42]>")
        token_id = self._token_id_of(text[0])
        if token_id is None:
            self._fail(f"{text[0]} is not one token of this model; quote it to match it as text")
        return Token([(token_id, token_id)], negated)

    def _peek(self, count: int = 1) -> str:
        return self._source[self._position : self._position + count]

    def _accept(self, character: str) -> bool:
        found = self._peek() == character
        self._position += found
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._source, self._position)
        if match:
            self._position = match.end()
        return match

    def _fail(self, problem: str) -> NoReturn:
        line = self._source.count("\n", 0, self._position) + 1
        column = self._position - self._source.rfind("\n", 0, self._position)
        raise GbnfError(f"line {line}, column {column}: {problem}")


def _complement(ranges: Iterable[Range]) -> list[Range]:
    gaps = []
    start = 0
    for first, last in sorted(ranges):
        if first > min(last, sys.maxunicode):
            continue
        if first > start:
            gaps.append((start, first - 1))
        start = max(start, last + 1)
    return [*gaps, (start, sys.maxunicode)] if start <= sys.maxunicode else gaps
