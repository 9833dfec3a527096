"""A request between the arrival of its body and the start of its jobs, and what it holds meanwhile."""

from __future__ import annotations

import asyncio
import contextlib
from contextvars import ContextVar
from typing import Awaitable, Callable, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from .large_bodies import BodyCharge

_Result = TypeVar("_Result")


class Preparation:
    def __init__(self, receive: Receive, on_end: Callable[[], None], charge: BodyCharge) -> None:
        """`receive` has given the whole body already."""
        self._receive = receive
        self._charge = charge
        self._had_turn = False
        self._turn = contextlib.ExitStack()
        self._held = contextlib.ExitStack()
        self._held.callback(on_end)
        self._held.callback(self.end_turn)

    async def make_room_for(self, size: int) -> None:
        """Call it with the body's size, and again if the request brings in more, such as a stored conversation."""
        lock = self._charge.bodies.turn

        async def acquire() -> None:
            await lock.acquire()
            self._turn.callback(lock.release)

        self._charge.raise_to(size)
        if self._charge.size and not self._had_turn:
            self._had_turn = True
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
