"""Finds the expressions that are regular, and so could be lexemes, and how their matches start and end."""

from __future__ import annotations

from collections import defaultdict
from typing import Mapping, NamedTuple

from .syntax import CharacterClass, Choice, Expression, Range, Reference, Repeat, Sequence, Text, Token

# llguidance compiles a lexeme by recursion, on the stack.
_MAX_DEPTH = 64


class Outline(NamedTuple):
    """Its sets of characters are bit masks of their first bytes in UTF-8, as the lexer looks one byte ahead.

    A set may hold too much, but never too little.
    """

    may_be_empty: bool
    first: int
    extending: int
    """What can follow a whole, non-empty match as part of a longer one."""
    alphabet: int


def operands(expression: Expression, rules: Mapping[str, Expression]) -> list[Expression]:
    if isinstance(expression, (Sequence, Choice)):
        return expression.items
    if isinstance(expression, Repeat):
        return [expression.item]
    return [rules[expression.name]] if isinstance(expression, Reference) else []


def regular_outlines(rules: Mapping[str, Expression]) -> dict[Expression, Outline]:
    """Works up from the leaves, so it never reaches an expression that depends on recursion or on a token."""
    users = defaultdict(list)
    missing: dict[Expression, int] = {}
    unvisited = [rules["root"]]
    while unvisited:
        expression = unvisited.pop()
        if expression not in missing:
            needed = operands(expression, rules)
            missing[expression] = len(needed)
            unvisited += needed
            for operand in needed:
                users[operand].append(expression)

    outlines: dict[Expression, Outline] = {}
    ready: list[Expression] = [
        each for each, count in missing.items() if count == 0 and not isinstance(each, Token)
    ]
    for _ in range(_MAX_DEPTH):
        level, ready = ready, []
        for expression in level:
            parts = [outlines[operand] for operand in operands(expression, rules)]
            outlines[expression] = outline(expression, parts)
            for user in users[expression]:
                missing[user] -= 1
                if missing[user] == 0:
                    ready.append(user)
    return outlines


def outline(expression: Expression, parts: list[Outline]) -> Outline:
    """`parts` are the outlines of its operands."""
    if isinstance(expression, Text):
        alphabet = _first_bytes([(code, code) for code in map(ord, set(expression.text))])
        first = 1 << expression.text[0].encode()[0] if expression.text else 0
        return Outline(not expression.text, first, 0, alphabet)
    if isinstance(expression, CharacterClass):
        first = _first_bytes(expression.ranges)
        return Outline(False, first, 0, first)
    if isinstance(expression, Repeat):
        return _repeated(parts[0], expression)
    combine = _either if isinstance(expression, Choice) else _followed_by
    whole = parts[0]
    for part in parts[1:]:
        whole = combine(whole, part)
    return whole


def _either(one: Outline, other: Outline) -> Outline:
    alphabet = one.alphabet | other.alphabet
    extending = alphabet if one.first & other.first else one.extending | other.extending
    return Outline(one.may_be_empty or other.may_be_empty, one.first | other.first, extending, alphabet)


def _followed_by(head: Outline, tail: Outline) -> Outline:
    alphabet = head.alphabet | tail.alphabet
    continues_head = head.extending | (head.first if head.may_be_empty else 0)
    if continues_head & tail.first:
        extending = alphabet
    elif tail.may_be_empty:
        extending = head.extending | tail.first | tail.extending
    else:
        extending = tail.extending
    first = head.first | (tail.first if head.may_be_empty else 0)
    return Outline(head.may_be_empty and tail.may_be_empty, first, extending, alphabet)


def _repeated(item: Outline, repeat: Repeat) -> Outline:
    extending = item.extending
    if repeat.most != 1:
        if item.extending & item.first:
            extending = item.alphabet
        elif repeat.most != repeat.least or item.may_be_empty:
            extending |= item.first
    return Outline(item.may_be_empty or repeat.least == 0, item.first, extending, item.alphabet)


def _first_bytes(ranges: list[Range]) -> int:
    mask = 0
    for first, last in ranges:
        mask |= (2 << chr(last).encode()[0]) - (1 << chr(first).encode()[0])
    return mask
