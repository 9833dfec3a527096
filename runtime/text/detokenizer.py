"""Turns one choice's tokens into text as they arrive, and watches for stop strings."""

from __future__ import annotations

import codecs
import re
from typing import Collection

from ..sampling.params import SamplingParams
from .tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")

# A hidden token that a stop string spells is matched as a lone surrogate, which decoded text never has.
_STAND_INS = range(0xD800, 0xE000)
_STAND_IN = re.compile(r"[\ud800-\udfff]")


class Detokenizer:
    """Text that has been taken is final: it never ends inside a character or a possible stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        params: SamplingParams,
        starts_text: bool,
        is_reply: bool = False,
        shown_tokens: Collection[int] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._hidden = tokenizer.control_tokens if params.skip_special_tokens else {}
        self._shown = shown_tokens
        self._stops = params.stop_strings
        self._spelt_stops = self._stops
        self._stand_ins: dict[str, str] = {}
        self._keeps_stop = params.include_stop_str_in_output
        self._longest_stop = max(map(len, self._stops), default=0)
        self._drops_word_marker = starts_text and tokenizer.marks_first_word
        self._is_reply = is_reply
        self._after_bare_marker = False
        self._utf8 = _Utf8Decoder("replace")
        self._untaken = ""
        self._ended = False
        self.length = 0
        """Characters so far, taken or not."""
        self.stop_string: str | None = None
        """The one that ended the text."""

    def push(self, token_id: int, may_stop: bool = True) -> bool:
        """Returns whether this token completed a stop string, which ends the text."""
        if token_id in self._hidden and token_id not in self._shown:
            return bool(self._stops) and self._push_hidden(self._hidden[token_id].content, may_stop)
        text = self._utf8.decode(self._tokenizer.token_bytes(token_id))
        if self._drops_word_marker and text and token_id not in self._tokenizer.control_tokens:
            text = self._without_word_marker(text)
        self._untaken += text
        self.length += len(text)
        return bool(self._stops) and may_stop and self._cut_at_stop(len(text))

    def end(self) -> None:
        if not self._ended:
            unfinished_character = self._utf8.decode(b"", final=True)
            self._untaken += unfinished_character
            if unfinished_character:
                self._cut_at_stop(len(unfinished_character))
            self._ended = True

    def take(self) -> str:
        held = self._possible_stop_length() if self._stops and not self._ended else 0
        ready = len(self._untaken) - held
        text, self._untaken = self._untaken[:ready], self._untaken[ready:]
        return _STAND_IN.sub("", text) if self._stand_ins else text

    def _push_hidden(self, spelling: str, may_stop: bool) -> bool:
        if spelling not in self._stand_ins:
            is_in_stop = any(spelling in stop for stop in self._spelt_stops)
            if not is_in_stop or len(self._stand_ins) == len(_STAND_INS):
                return False
            stand_in = self._stand_ins[spelling] = chr(_STAND_INS[len(self._stand_ins)])
            replaced = [stop.replace(spelling, stand_in) for stop in self._stops[-len(self._spelt_stops) :]]
            self._stops = (*self._spelt_stops, *replaced)
        self._untaken += self._stand_ins[spelling]
        return may_stop and self._cut_at_stop(1)

    def _without_word_marker(self, text: str) -> str:
        is_indent = self._after_bare_marker and text[:2].isspace()
        # Llama 2 and CodeLlama open a reply with a bare marker, and then mark its first word as well.
        self._after_bare_marker = self._is_reply and text == " " and not self._after_bare_marker
        self._drops_word_marker = self._after_bare_marker
        return text[1:] if text[0] == " " and not is_indent else text

    def _cut_at_stop(self, new_characters: int) -> bool:
        text = self._untaken
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(0, len(text) - new_characters - len(stop) + 1))
            if start >= 0:
                matches.append((start, start + len(stop)))
        if not matches:
            return False
        start, end = min(matches)
        spellings = {ord(stand_in): spelling for spelling, stand_in in self._stand_ins.items()}
        self.stop_string = text[start:end].translate(spellings)
        self._untaken = text[:start] + (self.stop_string if self._keeps_stop else "")
        self._ended = True
        return True

    def _possible_stop_length(self) -> int:
        text = self._untaken
        for length in range(min(len(text), self._longest_stop - 1), 0, -1):
            tail = text[-length:]
            if any(stop.startswith(tail) for stop in self._stops):
                return length
        return 0
