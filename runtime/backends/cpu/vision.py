"""Runs the vision graph on threads of its own, which give way to the decoder's."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ...bundle.bundle import VISION_GRAPH, VISION_WEIGHTS, Bundle
from ..image_queue import ImageQueue
from .session import Session

if TYPE_CHECKING:
    from concurrent.futures import Future

    import numpy as np
    from numpy.typing import NDArray

_NICENESS = 10


class VisionTower:
    def __init__(self, bundle: Bundle, instruction_set: str, threads: int) -> None:
        self._queue = ImageQueue()
        self._session = self._queue.submit(_open, bundle, instruction_set, threads).result()

    def encode(self, inputs: dict[str, NDArray[np.float32]]) -> Future[NDArray[np.float32]]:
        return self._queue.submit(self._session.run, inputs)

    def close(self) -> None:
        self._queue.close()


def _open(bundle: Bundle, instruction_set: str, threads: int) -> Session:
    os.nice(_NICENESS)  # on Linux, of this thread and of those that it starts
    return Session(
        bundle.path / VISION_GRAPH, bundle.path / VISION_WEIGHTS, instruction_set, threads, rare=True
    )
