"""What a protocol implements to turn the frontend's deltas into its own reply."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Callable, Iterable, List, Sequence, TypeVar, cast

import msgspec

from ...runtime.frontend.deltas import Delta
from ...runtime.frontend.output_collector import OutputCollector
from ..errors import OPENAI_ERRORS
from ..stream_formats import json_line

_encode = msgspec.json.Encoder().encode
_ITEMS_AT_A_TIME = 64

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")


class ReplyWriter(ABC):
    """Writes one request's reply. `GenerationResponse` calls either `whole` or the methods that return events.

    It calls them on a thread if they have much to write. The encoder holds the GIL, so what can be large should be
    built with `json_list` and `json_around`.
    """

    errors = OPENAI_ERRORS
    repeats_prompt = False
    """Whether each choice starts with its prompt, as text or as ids."""

    def __init__(self, reply_id: str, outputs: list[OutputCollector], streamed: bool) -> None:
        """`outputs` has one collector for each of the request's prompts."""
        self.id = reply_id
        self.outputs = outputs
        self.streamed = streamed

    @abstractmethod
    def whole(self) -> bytes:
        """The JSON body, once all outputs are done."""

    def opening_events(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, output: OutputCollector, deltas: list[Delta]) -> bytes:
        """The events for `deltas`, which were taken from `output`."""

    @abstractmethod
    def closing_events(self) -> bytes:
        """The end of a stream that has finished."""

    def error_events(self, message: str) -> bytes:
        """The end of a stream that has failed."""
        return self.errors.last_events(self.errors.body(500, message))


def json_around(items: Iterable[_Value], wrap: Callable[[list[_Value]], Any]) -> bytes:
    """The JSON of `wrap(list(items))`, encoded an item at a time. Joining bytes does not hold the GIL."""
    gap = b"\0"  # which JSON never holds
    head, tail = _encode(wrap(cast(List[_Value], [msgspec.Raw(gap)]))).split(gap)
    pieces = [piece for item in items for piece in (b",", _encode(item))]
    return b"".join([head, *pieces[1:], tail])


def json_list(convert: Callable[[_Item], _Value], items: Sequence[_Item]) -> list[_Value]:
    """Stands for `items`, converted, inside a reply. A long list never exists as objects all at once."""
    if len(items) <= _ITEMS_AT_A_TIME:
        return list(map(convert, items))
    pieces = []
    for start in range(0, len(items), _ITEMS_AT_A_TIME):
        run = _encode(list(map(convert, items[start : start + _ITEMS_AT_A_TIME])))
        pieces += [b"," if start else b"[", run[1:-1]]
    return cast(List[_Value], msgspec.Raw(b"".join([*pieces, b"]"])))


def data_event(payload: Any) -> bytes:
    """A server-sent event that holds `payload` as JSON."""
    return b"".join((b"data: ", json_line(payload), b"\n"))
