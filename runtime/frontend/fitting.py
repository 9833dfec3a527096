"""Tokenises the inputs of a model that embeds or scores, and either cuts or refuses those that are too long."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

from ..errors import RequestError
from ..text.framing import Frame, shares_of_room
from ..text.tokenizer import Tokenizer, check_unicode
from .request import Prompt, Truncation

# Tokenising megabytes takes seconds, so only the part of a text that could fit is read. A tokenizer may drop
# whitespace and unknown words, so a token can stand for more characters than it spells.
_MOST_CHARS_PER_TOKEN = 128
# Enough to share among the cores, and few enough that a refusal comes quickly.
_TEXTS_AT_A_TIME = 16


class Text(NamedTuple):
    field: str
    ids: list[int]


class Fitter:
    def __init__(
        self, tokenizer: Tokenizer, max_length: int, truncation: Truncation, usual_side: str
    ) -> None:
        tokens, side = truncation.tokens, truncation.side or usual_side
        if tokens is not None and tokens != -1 and not 1 <= tokens <= max_length:
            raise RequestError(
                f"truncate_prompt_tokens must be from 1 to this model's limit of {max_length}, or -1 for that "
                f"limit, not {tokens}.",
                "truncate_prompt_tokens",
            )
        if side not in ("left", "right"):
            raise RequestError(f"truncation_side must be left or right, not {side!r}.", "truncation_side")
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._may_cut = tokens is not None
        self._limit = max_length if tokens is None or tokens == -1 else tokens
        self._keeps_end = side == "left"

    def encode(self, inputs: Sequence[Prompt], field: str, prompt: str, most: int | None) -> Iterator[Text]:
        """With no special tokens. Each is cut to `most` tokens, if that is given."""
        readable = self._max_length * _MOST_CHARS_PER_TOKEN
        for start in range(0, len(inputs), _TEXTS_AT_A_TIME):
            batch = inputs[start : start + _TEXTS_AT_A_TIME]
            texts = [prompt + each for each in batch if isinstance(each, str)]
            pieces = [text[self._kept(len(text), readable)] for text in texts]
            encoded = zip(texts, self._tokenizer.encode_each(pieces, field))
            for index, each in enumerate(batch, start):
                name = field if len(inputs) == 1 else f"{field}[{index}]"
                text, ids = next(encoded) if isinstance(each, str) else ("", list(each))
                ids = ids[self._kept(len(ids), most)] if most else ids
                is_cut_anyway = len(ids) == most or (self._may_cut and len(ids) > self._limit)
                if len(text) > readable and not is_cut_anyway:
                    raise self._too_long(name, f"has {len(text)} characters")
                if len(text) > readable:  # the tokenizer saw only a part, and a reply may repeat the rest
                    check_unicode(text, name)
                yield Text(name, ids)

    def fit(self, frame: Frame, first: Text, second: Text | None = None) -> tuple[list[int], int]:
        """The model's input, and where its tokens of type 1 start, or 0 if it has none."""
        head, tail = first.ids, second.ids if second else []
        length = len(head) + len(tail) + frame.size
        if length > self._limit:
            if not self._may_cut:
                counted = f"has {length} tokens" + (" together with its query" if second else "")
                raise self._too_long((second or first).field, counted)
            if self._limit < frame.size:
                raise RequestError(
                    f"truncate_prompt_tokens is {self._limit}, but the special tokens alone take {frame.size}. "
                    "Raise it.",
                    "truncate_prompt_tokens",
                )
            shares = shares_of_room(len(head), len(tail), self._limit - frame.size)
            head, tail = (ids[self._kept(len(ids), share)] for ids, share in zip((head, tail), shares))
        second_type = (
            0 if frame.second_type_at is None else len(frame.before) + len(head) + frame.second_type_at
        )
        return frame.around(head, tail), second_type

    def _kept(self, length: int, most: int) -> slice:
        return slice(max(length - most, 0), None) if self._keeps_end else slice(most)

    def _too_long(self, field: str, problem: str) -> RequestError:
        way_out = "" if self._may_cut else ", or set truncate_prompt_tokens to -1 to have it cut"
        return RequestError(
            f"This model's maximum context length is {self._max_length} tokens, but {field} {problem}. "
            f"Shorten it{way_out}.",
            field,
            "context_length_exceeded",
        )
