"""Writes a GBNF grammar as Lark that allows the same texts."""

from __future__ import annotations

import json
from typing import Collection, Mapping

from .lexemes import Node, split_into_lexemes
from .regular import operands
from .syntax import CharacterClass, Choice, Expression, Range, Repeat, Text, Token

_NO_CHARACTER = r"/[^\x00-\x{10ffff}]/"


def to_lark(rules: Mapping[str, Expression], eos_token_ids: Collection[int]) -> str:
    return _Writer(rules, eos_token_ids).write(split_into_lexemes(rules))


class _Writer:
    """Gives every expression a name, since llguidance allows little nesting within one line."""

    def __init__(self, rules: Mapping[str, Expression], eos_token_ids: Collection[int]) -> None:
        self._rules = rules
        self._eos_ranges = [(token_id, token_id) for token_id in eos_token_ids]
        self._rule_names: dict[Node, str] = {}
        self._lexeme_names: dict[str, str] = {}
        self._lexemes: dict[Expression, str] = {}
        self._unwritten: list[Node] = []

    def write(self, root: Node) -> str:
        lines = [f"start: {self._symbol(root)}"]
        while self._unwritten:
            node = self._unwritten.pop()
            body = _combined(node.expression, [self._symbol(child) for child in node.children])
            lines.append(f"{self._rule_names[node]}: {body}")
        lines += [f"{name}: {body}" for body, name in self._lexeme_names.items()]
        return "\n".join(lines)

    def _symbol(self, node: Node) -> str:
        if isinstance(node.expression, Token):
            return self._token(node.expression)
        if not node.children:
            return self._lexeme(node.expression)
        if node not in self._rule_names:
            self._rule_names[node] = f"r{len(self._rule_names)}"
            self._unwritten.append(node)
        return self._rule_names[node]

    def _lexeme(self, expression: Expression) -> str:
        if expression not in self._lexemes:
            body = self._lexeme_body(expression)
            self._lexemes[expression] = self._lexeme_names.setdefault(body, f"L{len(self._lexeme_names)}")
        return self._lexemes[expression]

    def _lexeme_body(self, expression: Expression) -> str:
        if isinstance(expression, Text):
            return json.dumps(expression.text, ensure_ascii=False).replace("\x7f", r"\u007f")
        if isinstance(expression, CharacterClass):
            return _character_class(expression.ranges)
        return _combined(expression, [self._lexeme(part) for part in operands(expression, self._rules)])

    def _token(self, token: Token) -> str:
        # As in llama.cpp, the text can end only where the grammar does.
        ranges = token.ranges + self._eos_ranges if token.negated else token.ranges
        listed = ",".join(f"{first}-{last}" for first, last in ranges)
        return f"<[{'^' if token.negated else ''}{listed}]>"


def _combined(expression: Expression, parts: list[str]) -> str:
    if isinstance(expression, Repeat):
        most = "" if expression.most is None else expression.most
        return f"{parts[0]}{{{expression.least},{most}}}"
    return (" | " if isinstance(expression, Choice) else " ").join(parts)


def _character_class(ranges: list[Range]) -> str:
    listed = "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in ranges)
    return f"/[{listed}]/" if ranges else _NO_CHARACTER
