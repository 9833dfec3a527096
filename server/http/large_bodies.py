"""Bounds the memory that large bodies take, over all open requests."""

from __future__ import annotations

import asyncio

from .body_limits import Refusal

_LARGE_BYTES = 1 << 16
_BUDGET_BYTES = 256 << 20


class LargeBodies:
    def __init__(self) -> None:
        self.size = 0
        self.turn = asyncio.Lock()
        """Tokenising takes about 200 times a text's size in memory, so they are prepared one at a time."""


class BodyCharge:
    """One request's share of the budget. A small body is free."""

    def __init__(self, bodies: LargeBodies) -> None:
        self.bodies = bodies
        self.size = 0

    def raise_to(self, size: int) -> None:
        if size <= max(self.size, _LARGE_BYTES):
            return
        self.bodies.size += size - self.size
        self.size = size
        if self.bodies.size > _BUDGET_BYTES:
            raise Refusal(429, "The server holds too many large requests. Try again shortly.", "queue_full")

    def refund(self) -> None:
        self.bodies.size -= self.size
