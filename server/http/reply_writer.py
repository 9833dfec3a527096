"""What a protocol implements to turn the frontend's deltas into its own reply."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import msgspec

from ...runtime.frontend.output_collector import OutputCollector

_encode = msgspec.json.Encoder().encode


class ReplyWriter(ABC):
    """Writes one request's reply. `GenerationResponse` calls either `whole` or the methods that return events."""

    def __init__(self, reply_id: str, outputs: list[OutputCollector], streamed: bool) -> None:
        """`outputs` has one collector for each of the request's prompts."""
        self.id = reply_id
        self.outputs = outputs
        self.streamed = streamed

    @abstractmethod
    def whole(self) -> Any:
        """The body, once all outputs are done."""

    def opening_events(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, output: OutputCollector) -> bytes:
        """The events for what is new in `output`."""

    @abstractmethod
    def closing_events(self) -> bytes:
        """The end of a stream that has finished."""

    @abstractmethod
    def error_events(self, message: str) -> bytes:
        """The end of a stream that has failed."""


def data_event(payload: Any) -> bytes:
    """A server-sent event that holds `payload` as JSON."""
    data = _encode(payload)
    if not data.isascii():
        # These are legal inside JSON, but some clients split lines at them.
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"data: " + data + b"\n\n"
