"""Sends a reply's body without holding up others, and keeps a silent stream open."""

from __future__ import annotations

import asyncio
import time

from starlette.types import Send

from ..stream_formats import StreamFormat

KEEP_ALIVE_SECONDS = 5.0
"""Proxies cut a connection that is idle, commonly after 30 or 60 seconds."""

_PIECE_BYTES = 1 << 20


class EventStream:
    def __init__(self, send: Send, stream_format: StreamFormat) -> None:
        self._send = send
        self._format = stream_format
        self._writing = asyncio.Lock()  # or a comment could land between the pieces of an event
        self._last_write = time.monotonic()
        self._is_open = False

    async def open(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": self._format.headers})
        self._is_open = True

    async def write(self, events: bytes, is_last: bool = False) -> None:
        async with self._writing:
            if self._is_open:
                await send_body(self._send, events, is_last)
                self._is_open = not is_last
            self._last_write = time.monotonic()

    async def keep_alive(self) -> None:
        """Runs until it is cancelled."""
        while True:
            silence = time.monotonic() - self._last_write
            if silence < KEEP_ALIVE_SECONDS:
                await asyncio.sleep(KEEP_ALIVE_SECONDS - silence)
            else:
                await self.write(self._format.keep_alive)


async def send_body(send: Send, body: bytes, is_last: bool) -> None:
    """In pieces: the event loop copies, and perhaps encrypts, each of them in one go."""
    start = 0
    while len(body) - start > _PIECE_BYTES:
        await send(
            {"type": "http.response.body", "body": body[start : start + _PIECE_BYTES], "more_body": True}
        )
        await asyncio.sleep(0)
        start += _PIECE_BYTES
    await send({"type": "http.response.body", "body": body[start:], "more_body": not is_last})
