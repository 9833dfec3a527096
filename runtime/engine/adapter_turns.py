"""Keeps the adapters of a batch within --max-loras, and lets the others take turns."""

from __future__ import annotations

from typing import Iterable

from ..backends.step import NO_ADAPTER
from .sequence import Request


class AdapterTurns:
    """A request whose adapter has no place waits, and those without an adapter go past it.

    When an adapter gets a place, all its requests that are waiting by then may go past too, so that they share
    batches. Later ones may not, or a busy adapter would keep its place for ever.
    """

    def __init__(self, max_loras: int) -> None:
        self._max_loras = max_loras
        self._last_in_turn: dict[int, int] = {}  # for each adapter in the batch, the id of a job
        self._is_contested = False

    def begin_step(self, running: Iterable[Request]) -> None:
        self._last_in_turn = {
            request.adapter_id: self._last_in_turn[request.adapter_id]
            for request in running
            if request.adapter_id != NO_ADAPTER
        }
        self._is_contested = False

    def must_wait(self, request: Request) -> bool:
        """To be asked of the waiting requests in their order."""
        if request.adapter_id == NO_ADAPTER:
            return False
        if request.adapter_id in self._last_in_turn:
            return self._is_contested and request.job.id > self._last_in_turn[request.adapter_id]
        self._is_contested = len(self._last_in_turn) == self._max_loras
        return self._is_contested

    def admit(self, request: Request, waiting: Iterable[Request]) -> None:
        if request.adapter_id != NO_ADAPTER and request.adapter_id not in self._last_in_turn:
            self._last_in_turn[request.adapter_id] = max(other.job.id for other in waiting)
