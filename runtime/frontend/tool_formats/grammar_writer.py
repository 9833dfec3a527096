"""A grammar builder that also knows markers, which are control tokens in some vocabularies and text in others."""

from __future__ import annotations

import re
from typing import Iterable

from ...grammar.builder import Grammar, literal
from ..reply_parser import marker_pieces

ANY_TEXT = "/(?s:.+)/?"


def tool_place(name: str) -> str:
    """What the path of a keyword in this tool's schema starts with."""
    return f"tools.{name}"


class GrammarWriter(Grammar):
    def marker(self, text: str) -> str:
        """`text`, with each control token in it as that token."""
        pieces = marker_pieces(text)
        token_ids = map(self.tokenizer.control_token_id, pieces)
        return " ".join(
            literal(piece) if token_id is None else f"<[{token_id}]>"
            for piece, token_id in zip(pieces, token_ids)
        )

    def text_through_marker(self, marker: str) -> str:
        """Any text, up to and including the first `marker`."""
        first, *rest = marker_pieces(marker)
        if self.tokenizer.control_token_id(first) is None:
            return " ".join([self.text_up_to(first), *map(self.marker, rest)])
        return f"{ANY_TEXT} {self.marker(marker)}"

    def text_without(self, markers: Iterable[str], lengths: tuple[int, int | None], then: str) -> str:
        """Text of a length within `lengths` that has none of `markers`, followed by the marker `then`."""
        least, most = lengths
        forbidden = "|".join(re.escape(marker).replace("/", "\\/") for marker in markers)
        text = f"(/(?s:.{{{least},{'' if most is None else most}}})/ & ~/(?s:.*)(?:{forbidden})(?s:.*)/)"
        if self.tokenizer.control_token_id(then) is None:
            # One lexeme, or the text would swallow the start of the marker: the lexer never goes back.
            return self.lexeme(f"{text} {literal(then)}")
        return f"{self.lexeme(text)} {self.marker(then)}"
