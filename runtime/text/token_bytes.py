"""The bytes that each token stands for, worked out from a tokenizer's decoder.

Decoding token by token through the library drops or invents spaces and breaks characters apart. With each
token's bytes known, text is just their concatenation.
"""

from __future__ import annotations

import json
import re
from typing import Any

from ..errors import EngineboxError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_ATTACHED_ENDINGS = (".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others as characters from 256 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    alphabet = {chr(byte): byte for byte in printable}
    alphabet.update({chr(256 + rank): byte for rank, byte in enumerate(others)})
    return alphabet


_BYTE_OF = _byte_level_alphabet()


class TokenSpelling:
    """Built from the `decoder` entry of a tokenizer.json."""

    def __init__(self, decoder: dict[str, Any] | None) -> None:
        self._replacements: list[tuple[str, str]] = []
        self._byte_level = False
        self._byte_fallback = False
        # With no decoder, the library puts a space between tokens.
        self._separator = "" if decoder else " "
        self.marks_first_word = decoder is None
        """Whether a text's first token begins with a space that is no part of the text."""
        if decoder:
            self._learn(decoder)

    @classmethod
    def of(cls, backend: Any) -> TokenSpelling:
        decoder = backend.decoder
        return cls(json.loads(decoder.__getstate__()) if decoder else None)

    def bytes_of(self, piece: str) -> bytes:
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes([int(match[1], 16)])
        if self._byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        return self.bytes_of_added(piece)

    def bytes_of_added(self, piece: str) -> bytes:
        """Added tokens are matched in the plain text, so they are never spelt in the byte alphabet."""
        text = self._separator + piece
        for old, new in self._replacements:
            text = text.replace(old, new)
        return text.encode()

    def _learn(self, decoder: dict[str, Any]) -> None:
        kind = decoder["type"]
        if kind == "Sequence":
            for part in decoder["decoders"]:
                self._learn(part)
        elif kind == "ByteLevel":
            self._byte_level = True
        elif kind == "ByteFallback":
            self._byte_fallback = True
        elif kind == "Replace" and "String" in decoder["pattern"]:
            self._replacements.append((decoder["pattern"]["String"], decoder["content"]))
        elif kind == "Metaspace":
            self._replacements.append((decoder["replacement"], " "))
            self.marks_first_word = decoder.get("prepend_scheme") != "never"
        elif kind == "WordPiece":
            self._separator, self.marks_first_word = " ", True
            self._replacements.append((f" {decoder['prefix']}", ""))
            if decoder["cleanup"]:
                self._replacements += [(f" {ending}", ending) for ending in _ATTACHED_ENDINGS]
        elif kind == "Strip" and (decoder["content"], decoder["start"], decoder["stop"]) == (" ", 1, 0):
            self.marks_first_word = True
        elif kind != "Fuse":
            raise EngineboxError(
                f"The tokenizer's {kind} decoder is not supported. Use a byte-level, SentencePiece or WordPiece "
                "tokenizer; --tokenizer names another."
            )
