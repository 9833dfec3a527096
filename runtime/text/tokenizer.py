"""The one tokenizer type that serving knows: a bundle's tokenizer.json."""

from __future__ import annotations

from typing import Any, Sequence

import tokenizers

from ..bundle.bundle import TOKENIZER, Bundle
from ..errors import EngineboxError, RequestError
from .framing import Frame
from .token_bytes import TokenSpelling

# The library raises for an id that does not fit in 32 bits.
_ID_LIMIT = 1 << 32


class Tokenizer:
    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.file = bundle.path / TOKENIZER
        source = bundle.tokenizer_json
        try:
            self._backend = tokenizers.Tokenizer.from_buffer(source)
        except Exception as error:  # the library raises nothing narrower
            raise EngineboxError(
                f"tokenizers {tokenizers.__version__} cannot read {self.file}: {error}. "
                "Upgrade it, which needs Python 3.9 or later."
            ) from None
        self._longest_token_chars = bundle.manifest.vocabulary.longest_token_chars
        self._added = self._backend.get_added_tokens_decoder()
        self.control_tokens = {token_id: token for token_id, token in self._added.items() if token.special}
        self._control_ids = {token.content: token_id for token_id, token in self.control_tokens.items()}
        self._spelling = TokenSpelling.of(self._backend)
        self._bytes: dict[int, bytes] = {}

    @property
    def marks_first_word(self) -> bool:
        return self._spelling.marks_first_word

    def encode(self, text: str, add_special_tokens: bool = True, field: str = "prompt") -> list[int]:
        return encode_with(self._backend, text, add_special_tokens, field)

    def encode_each(self, texts: list[str], field: str) -> list[list[int]]:
        """With no special tokens, and on all cores."""
        for text in texts:
            check_unicode(text, field)
        return [encoding.ids for encoding in self._backend.encode_batch(texts, add_special_tokens=False)]

    def frame(self, is_pair: bool) -> Frame:
        return Frame.of(self._backend, is_pair)

    def decode(self, token_ids: Sequence[int]) -> str:
        """All of it, control tokens too."""
        return self._backend.decode_batch([list(token_ids)], skip_special_tokens=False)[0]

    def piece(self, token_id: int) -> str | None:
        """The token as the vocabulary writes it."""
        return self._backend.id_to_token(token_id)

    def control_token_id(self, text: str) -> int | None:
        return self._control_ids.get(text)

    def single_token_id(self, text: str) -> int | None:
        """The token that spells all of `text`, if there is one."""
        return self._backend.token_to_id(text) if text.isprintable() else None

    def check_could_fit(self, characters: int, max_tokens: int, field: str) -> None:
        """Encoding megabytes takes seconds, so first refuse what no encoding could make fit."""
        if characters > max_tokens * self._longest_token_chars:
            raise RequestError(
                f"This model's maximum context length is {max_tokens} tokens, but {field} has "
                f"{characters} characters. Shorten it.",
                field,
                "context_length_exceeded",
            )

    def token_bytes(self, token_id: int) -> bytes:
        """Empty for an id that the tokenizer lacks."""
        known = self._bytes.get(token_id)
        if known is None:
            known = self._spell(token_id)
            if known:  # or a client could fill the table with ids that do not exist
                self._bytes[token_id] = known
        return known

    def has_text(self, token_ids: Sequence[int]) -> bool:
        return any(token_id not in self.control_tokens for token_id in token_ids)

    def _spell(self, token_id: int) -> bytes:
        if token_id in self.control_tokens:
            return self.control_tokens[token_id].content.encode()
        if token_id in self._added:
            return self._spelling.bytes_of_added(self._added[token_id].content)
        piece = self._backend.id_to_token(token_id) if 0 <= token_id < _ID_LIMIT else None
        return b"" if piece is None else self._spelling.bytes_of(piece)


def encode_with(backend: Any, text: str, add_special_tokens: bool, field: str) -> list[int]:
    check_unicode(text, field)
    # Unlike `encode`, the batch call lets other threads run meanwhile.
    return backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids


def check_unicode(text: str, field: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{field} is not valid Unicode: it has half of a surrogate pair at character {error.start}.",
            field,
        ) from None
