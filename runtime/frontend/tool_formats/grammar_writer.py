"""A grammar builder that also knows markers, which are control tokens in some vocabularies and text in others."""

from __future__ import annotations

from ...grammar.builder import Grammar, literal

ANY_TEXT = "/(?s:.+)/?"


class GrammarWriter(Grammar):
    def marker(self, text: str) -> str:
        token_id = self.tokenizer.control_token_id(text)
        return literal(text) if token_id is None else f"<[{token_id}]>"

    def text_through_marker(self, marker: str) -> str:
        """Any text, up to and including the first `marker`."""
        if self.tokenizer.control_token_id(marker) is None:
            return self.text_up_to(marker)
        return f"{ANY_TEXT} {self.marker(marker)}"
