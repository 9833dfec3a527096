"""Chooses which parts of a grammar become lexemes.

GBNF has no lexer: a rule may end at any character. llguidance has a greedy one, which never backtracks. A lexeme
for each character is always right, but then the parser runs for every byte of every token in the vocabulary. So we
start from the largest regular parts, and split those for which greed could shut out a valid text.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Hashable, Iterable, Mapping

from .regular import Outline, operands, outline, regular_outlines
from .syntax import CharacterClass, Expression, GbnfError, Reference, Repeat, Sequence, Text, Token

# Steps of analysis, after which a grammar gets a lexeme for each character. It bounds the cost of translating.
_MAX_STEPS = 500_000
_STEPS_PER_NODE = 20
MAX_NODES = 60_000
"""llguidance numbers its symbols in 16 bits."""

_TOKEN = Outline(may_be_empty=False, first=1 << 256, extending=0, alphabet=1 << 256)


@dataclass(eq=False)
class _Point:
    """A place between characters. The points make a finite automaton, which allows all that the grammar does."""

    next: list[_Point] = field(default_factory=list)
    starts: Node | None = None


@dataclass(eq=False)
class Node:
    """One use of an expression. It is a lexeme or a token until it is split into children."""

    expression: Expression
    children: list[Node] = field(default_factory=list)
    entry: _Point = field(default_factory=_Point)
    exit: _Point = field(default_factory=_Point)


class _TooCostly(Exception):
    pass


def split_into_lexemes(rules: Mapping[str, Expression]) -> Node:
    """The root's node."""
    try:
        graph = _Graph(rules, regular_outlines(rules), _MAX_STEPS)
        while conflicts := graph.conflicts():
            graph.split(conflicts)
        return graph.root
    except _TooCostly:
        pass
    try:
        return _Graph(rules, {}, MAX_NODES * _STEPS_PER_NODE).root
    except _TooCostly:
        raise GbnfError(
            f"it must be read by the character, and the limit for that is {MAX_NODES} characters and elements"
        ) from None


class _Graph:
    def __init__(
        self, rules: Mapping[str, Expression], regular: dict[Expression, Outline], max_steps: int
    ) -> None:
        self._rules = rules
        self._outlines = regular
        self._steps_left = max_steps
        self._shared: dict[Expression, Node] = {}
        self._must_split: list[Node] = []
        self.root = self._node(rules["root"])
        self.split([])

    def split(self, nodes: Iterable[Node]) -> None:
        self._must_split += nodes
        while self._must_split:
            node = self._must_split.pop()
            expression = node.expression
            if isinstance(expression, Text):
                parts: list[Expression] = [Text(character) for character in expression.text]
            else:
                parts = operands(expression, self._rules)
            node.children = [self._node(part) for part in parts]
            _link(node)

    def conflicts(self) -> list[Node]:
        """The lexemes that could hide a rival for the same text, or swallow the start of what follows them."""
        found: dict[Node, None] = {}
        unvisited = [self._lexemes_at([self.root.entry])]
        seen = {frozenset(unvisited[0])}
        while unvisited:
            for rivals in self._by_first_byte(unvisited.pop()):
                long = [node for node in rivals if not _is_atom(node.expression)]
                if long and len(set(map(self._identity, rivals))) > 1:
                    found.update(dict.fromkeys(long))
                    continue
                following = self._lexemes_at([node.exit for node in rivals])
                extending = self._outlines[rivals[0].expression].extending
                if any(extending & self._outlines[node.expression].first for node in following):
                    found.update(dict.fromkeys(long))
                if frozenset(following) not in seen:
                    seen.add(frozenset(following))
                    unvisited.append(following)
        return list(found)

    def _node(self, expression: Expression) -> Node:
        """Each use of a regular rule gets its own node, so that a conflict at one does not slow the others."""
        if expression in self._shared:
            return self._shared[expression]
        self._spend(_STEPS_PER_NODE)
        node = Node(expression)
        if _is_atom(expression) and expression not in self._outlines:
            self._outlines[expression] = _TOKEN if isinstance(expression, Token) else outline(expression, [])
        if expression in self._outlines:
            node.entry.starts = node
            node.entry.next = [node.exit] if self._outlines[expression].may_be_empty else []
        else:
            self._shared[expression] = node
            self._must_split.append(node)
        return node

    def _lexemes_at(self, points: list[_Point]) -> list[Node]:
        reached = list(points)
        seen = set(points)
        for point in reached:
            self._spend(1 + len(point.next))
            fresh = [each for each in point.next if each not in seen]
            seen.update(fresh)
            reached += fresh
        return [point.starts for point in reached if point.starts]

    def _by_first_byte(self, nodes: list[Node]) -> list[tuple[Node, ...]]:
        groups = defaultdict(list)
        for node in nodes:
            remaining = self._outlines[node.expression].first
            self._spend(1 + bin(remaining).count("1") // 4)
            while remaining:
                byte = remaining.bit_length() - 1
                groups[byte].append(node)
                remaining ^= 1 << byte
        return list(dict.fromkeys(map(tuple, groups.values())))

    @staticmethod
    def _identity(node: Node) -> Hashable:
        """Lexemes with the same identity match the same texts, so neither can hide the other."""
        expression = node.expression
        if isinstance(expression, Reference):
            return Reference, expression.name
        return expression.text if isinstance(expression, Text) else expression

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise _TooCostly


def _is_atom(expression: Expression) -> bool:
    if isinstance(expression, Text):
        return len(expression.text) <= 1
    return isinstance(expression, (CharacterClass, Token))


def _link(node: Node) -> None:
    expression = node.expression
    node.entry.starts = None
    node.entry.next = []
    if isinstance(expression, (Sequence, Text)):
        point = node.entry
        for child in node.children:
            point.next.append(child.entry)
            point = child.exit
        point.next.append(node.exit)
        return
    for child in node.children:
        node.entry.next.append(child.entry)
        child.exit.next.append(node.exit)
    if isinstance(expression, Repeat):
        if expression.least == 0:
            node.entry.next.append(node.exit)
        if expression.most != 1:
            node.children[0].exit.next.append(node.children[0].entry)
