"""A request between the arrival of its body and the start of its jobs, and what it holds meanwhile."""

from __future__ import annotations

import asyncio
import contextlib
from contextvars import ContextVar
from typing import Awaitable, Callable, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive

_Result = TypeVar("_Result")

# Tokenising takes about 200 times a text's size in memory, so larger bodies are prepared one at a time.
LARGE_BODY_BYTES = 1 << 16


class Preparation:
    def __init__(self, receive: Receive, on_end: Callable[[], None], large_body_lock: asyncio.Lock) -> None:
        """`receive` has given the whole body already."""
        self._receive = receive
        self._large_body_lock = large_body_lock
        self._is_large = False
        self._turn = contextlib.ExitStack()
        self._held = contextlib.ExitStack()
        self._held.callback(on_end)
        self._held.callback(self.end_turn)

    async def take_turn_if_large(self, size: int) -> None:
        """Call it with the body's size, and again if the request brings in more, such as a stored conversation."""

        async def acquire() -> None:
            await self._large_body_lock.acquire()
            self._turn.callback(self._large_body_lock.release)

        if size > LARGE_BODY_BYTES and not self._is_large:
            self._is_large = True
            await self.unless_client_leaves(acquire())

    def end_turn(self) -> None:
        self._turn.close()

    def end(self) -> None:
        """Call it once the request's jobs are with the engine. From then on they count as its open jobs."""
        self._held.close()

    async def unless_client_leaves(self, work: Awaitable[_Result]) -> _Result:
        """If the client leaves first, this cancels the work and raises ClientDisconnect."""
        task = asyncio.ensure_future(work)
        leaving = asyncio.ensure_future(until_disconnect(self._receive))
        try:
            await asyncio.wait([task, leaving], return_when=asyncio.FIRST_COMPLETED)
            if leaving.done() and not task.done():
                raise ClientDisconnect
            return task.result()
        finally:
            task.cancel()
            leaving.cancel()


current_preparation: ContextVar[Preparation] = ContextVar("preparation")


async def until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
