"""Keeps finished responses in memory, for follow-ups and for reading back. The oldest are forgotten first."""

from __future__ import annotations

import threading
import time
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import Callable, NamedTuple, Sequence

# Upper bounds on what Python itself takes, beside the JSON.
_BYTES_PER_RESPONSE = 1024
_BYTES_PER_ITEM = 384
_BYTES_PER_REFERENCE = 16


class StoredItem(NamedTuple):
    id: str
    json: bytes


@dataclass(frozen=True)
class StoredResponse:
    body: bytes
    inputs: Sequence[StoredItem]
    """The whole conversation before the reply, so that a follow-up needs no earlier response to be kept."""
    outputs: Sequence[StoredItem]

    @property
    def items(self) -> list[StoredItem]:
        return [*self.inputs, *self.outputs]


class ResponseStore:
    """The responses of one conversation share their items, which count once. Any thread may use it."""

    def __init__(
        self, max_bytes: int, max_seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._max_bytes = max_bytes
        self._max_seconds = max_seconds
        self._clock = clock
        self._lock = threading.Lock()
        self._responses: OrderedDict[str, tuple[float, StoredResponse]] = OrderedDict()
        """Oldest first, each with the time at which it expires."""
        self._holders: Counter[int] = Counter()
        """How many responses hold each item, by the item's identity."""
        self._size = 0

    def put(self, response_id: str, response: StoredResponse) -> bool:
        """False if it would not fit even alone."""
        if (
            _own_size(response) + sum(map(_item_size, response.items)) > self._max_bytes
            or not self._max_seconds
        ):
            return False
        with self._lock:
            self._responses[response_id] = self._clock() + self._max_seconds, response
            self._size += _own_size(response)
            for item in response.items:
                if not self._holders[id(item)]:
                    self._size += _item_size(item)
                self._holders[id(item)] += 1
            self._trim()
        return True

    def get(self, response_id: str) -> StoredResponse | None:
        with self._lock:
            self._trim()
            entry = self._responses.get(response_id)
            return entry[1] if entry else None

    def delete(self, response_id: str) -> None:
        with self._lock:
            if response_id in self._responses:
                self._forget(response_id)

    def _trim(self) -> None:
        while self._responses:
            oldest, (expires, _) = next(iter(self._responses.items()))
            if self._size <= self._max_bytes and self._clock() < expires:
                return
            self._forget(oldest)

    def _forget(self, response_id: str) -> None:
        _, response = self._responses.pop(response_id)
        self._size -= _own_size(response)
        for item in response.items:
            self._holders[id(item)] -= 1
            if not self._holders[id(item)]:
                del self._holders[id(item)]
                self._size -= _item_size(item)


def _own_size(response: StoredResponse) -> int:
    references = len(response.inputs) + len(response.outputs)
    return _BYTES_PER_RESPONSE + len(response.body) + _BYTES_PER_REFERENCE * references


def _item_size(item: StoredItem) -> int:
    return _BYTES_PER_ITEM + len(item.id) + len(item.json)
