"""The ways in which a stream frames its events."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec

_encode = msgspec.json.Encoder().encode


class StreamFormat(NamedTuple):
    content_type: str
    event_end: bytes
    keep_alive: bytes
    """What clients skip."""

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        return [
            (b"content-type", f"{self.content_type}; charset=utf-8".encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
        ]


SERVER_SENT_EVENTS = StreamFormat("text/event-stream", b"\n\n", b": keep-alive\n\n")
JSON_LINES = StreamFormat("application/x-ndjson", b"\n", b"\n")


def json_line(payload: Any) -> bytes:
    data = _encode(payload)
    if not data.isascii():
        # These are legal inside JSON, but some clients split lines at them.
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return data + b"\n"
