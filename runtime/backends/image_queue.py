"""The thread on which a backend encodes images, one after another."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Callable, TypeVar

_Result = TypeVar("_Result")


class ImageQueue:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "images")
        self._unfinished: list[Future[Any]] = []

    def submit(self, function: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        future = self._thread.submit(function, *arguments)
        self._unfinished = [earlier for earlier in self._unfinished if not earlier.done()] + [future]
        return future

    def close(self) -> None:
        """Waits only for the image that is under way. Python 3.8's `shutdown` cannot cancel the others."""
        for future in self._unfinished:
            future.cancel()
        self._thread.shutdown()
