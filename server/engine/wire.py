"""The messages between the server and its engine process, sent as length-prefixed MessagePack."""

from __future__ import annotations

import struct
from typing import Any, List, Union

import msgspec

from ...runtime.options import Capacity
from ...runtime.protocol import Abort, Event, Job, Load, Message

_LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode


class Ready(Message):
    capacity: Capacity
    description: str


class Status(Message):
    """Sent alone when requests join the batch, since the step that reads their prompts can be long."""

    load: Load
    jobs_read: int
    """Since the engine started."""


class Report(Message):
    """Sent after every step. `seconds` is how long the step took."""

    events: List[Event]
    status: Status
    seconds: float


class Fatal(Message):
    message: str


Command = Union[Job, Abort]
Notice = Union[Ready, Status, Report, Fatal]


def frame(message: Any) -> bytes:
    payload = _encode(message)
    return _LENGTH.pack(len(payload)) + payload


class FrameReader:
    def __init__(self, message_type: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(message_type).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """The messages that `data` completes."""
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            messages.append(self._decode(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages
