"""Keeps control tokens that were typed into a message as text, so that nobody can forge a turn.

They are masked before the template renders. Then the template's own control tokens are swapped for aliases
that only a second tokenizer knows, the typed text is put back, and the prompt is encoded once, as a whole.
Encoding it in pieces would change the ids where the pieces meet.
"""

from __future__ import annotations

import itertools
import re
import secrets
import threading
from typing import Any, Iterable, Mapping

import tokenizers

from .tokenizer import Tokenizer, encode_with


class ControlTokenGuard:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._id_of = {token.content: token_id for token_id, token in tokenizer.control_tokens.items()}
        # Letters and digits pass through a template's filters, and through normalisers, unchanged.
        self._secret = "q" + secrets.token_hex(12)
        self._control = re.compile(_any_of(self._id_of) or "(?!)")
        self._control_start = re.compile(f"(?={self._control.pattern})")
        self._longest = max(map(len, self._id_of), default=0)
        self._beginnings = {token[:size] for token in self._id_of for size in range(1, len(token))}
        self._mask = re.compile(rf"{self._secret}m(\d+)q")
        self._literal: tuple[Any, dict[int, int]] | None = None
        self._lock = threading.Lock()

    def masked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._masked_text(value)
        if isinstance(value, Mapping):
            return {self.masked(key): self.masked(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self.masked(item) for item in value]
        return value

    def restored(self, masked: str, token: str) -> str:
        """Lets one control token through after all."""
        return masked.replace(self._masked_text(token), token)

    def encode(self, rendered: str, field: str) -> list[int]:
        if self._secret not in rendered:
            return self._tokenizer.encode(rendered, add_special_tokens=False, field=field)
        controls = self._tokenizer.control_tokens
        aliased = self._control.sub(lambda match: self._alias(self._id_of[match[0]]), rendered)
        text = self._mask.sub(lambda match: chr(int(match[1])), aliased)
        backend, real_ids = self._literal_tokenizer()

        ids = []
        for token_id in encode_with(backend, text, False, field):
            if token_id in controls and controls[token_id].content in text:
                # A unigram model finds them in its own vocabulary too.
                pieces = map(backend.model.tokenize, controls[token_id].content)
                ids += [piece.id for piece in itertools.chain.from_iterable(pieces)]
            else:
                ids.append(real_ids.get(token_id, token_id))
        return ids

    def _masked_text(self, text: str) -> str:
        """Hiding a token's first character is enough."""
        starts = {match.start() for match in self._control_start.finditer(text)}
        # A template may join this text to the next, which could complete a token.
        end = len(text.rstrip())
        starts.update(
            at for at in range(max(0, end - self._longest), end) if text[at:end] in self._beginnings
        )
        pieces = []
        done = 0
        for at in sorted(starts):
            pieces += [text[done:at], f"{self._secret}m{ord(text[at])}q"]
            done = at + 1
        return "".join([*pieces, text[done:]])

    def _alias(self, token_id: int) -> str:
        return f"{self._secret}a{token_id}q"

    def _literal_tokenizer(self) -> tuple[Any, dict[int, int]]:
        """Loaded on first use, as most servers never need it. Also the real id of each alias."""
        with self._lock:
            if self._literal is None:
                backend = tokenizers.Tokenizer.from_buffer(self._tokenizer.bundle.tokenizer_json)
                backend.encode_special_tokens = True
                aliases = {
                    token_id: tokenizers.AddedToken(
                        self._alias(token_id),
                        lstrip=real.lstrip,
                        rstrip=real.rstrip,
                        normalized=real.normalized,
                    )
                    for token_id, real in self._tokenizer.control_tokens.items()
                }
                backend.add_tokens(list(aliases.values()))
                real_ids = {backend.token_to_id(alias.content): real for real, alias in aliases.items()}
                self._literal = backend, real_ids
            return self._literal


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of `words`, nested by prefix: a flat one tries a thousand at every `<`."""
    branches = []
    may_end = False
    for first, group in itertools.groupby(sorted(words), key=lambda word: word[:1]):
        if first:
            branches.append(re.escape(first) + _any_of(word[1:] for word in group))
        else:
            may_end = True
    if not branches or (len(branches) == 1 and not may_end):
        return "".join(branches)
    return f"(?:{'|'.join(branches)}){'?' if may_end else ''}"
