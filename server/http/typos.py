"""Finds the name that a key is a misspelling of, in a time that does not grow with the number of names."""

from __future__ import annotations

from typing import Iterable

_SHORTEST_FOR_ONE_SLIP = 4
_SHORTEST_FOR_TWO_SLIPS = 9


class TypoIndex:
    """Two words are close if leaving a letter out of each makes them equal.

    That covers a letter that is missing, extra, wrong or out of place. A long name may lose a second one.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._exact = {_letters(name): name for name in names}
        self._close: dict[str, str] = {}
        for word, name in self._exact.items():
            if len(word) >= _SHORTEST_FOR_ONE_SLIP:
                forms = _with_omissions(word)
                if len(word) >= _SHORTEST_FOR_TWO_SLIPS:
                    forms = [shorter for form in forms for shorter in _with_omissions(form)]
                self._close.update(dict.fromkeys(forms, name))
        self._longest = max(map(len, self._exact), default=0) + 1
        self._starts = {form[:2] for form in self._close}
        self._endings = {form[-2:] for form in self._close}

    def meant_by(self, key: str) -> str | None:
        if key.startswith("_"):  # a client's private note, such as _id
            return None
        word = _letters(key)
        if word in self._exact:
            return self._exact[word]
        # Leaving one letter out cannot change both ends, so most keys need no more work than this.
        keeps_an_end = word[:2] in self._starts or word[-2:] in self._endings
        if len(word) > self._longest or not keeps_an_end:
            return None
        return next(filter(None, map(self._close.get, _with_omissions(word))), None)


def _letters(name: str) -> str:
    """`maxTokens` and `max-tokens` come to the same as `max_tokens`."""
    return name.lower().replace("_", "").replace("-", "")


def _with_omissions(word: str) -> list[str]:
    return [word, *(word[:index] + word[index + 1 :] for index in range(len(word)))]
