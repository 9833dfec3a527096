"""What the engine asks of a backend."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Protocol

if TYPE_CHECKING:
    from concurrent.futures import Future

    import numpy as np
    from numpy.typing import NDArray

    from ..options import Capacity
    from ..sampling.draws import Drawn, Draws
    from .step import Step


class Logits(Protocol):
    """A step's logits or, with no LM head, its final states, wherever they are. Valid until the next step."""

    def draw(self, draws: Draws) -> Callable[[], Drawn]:
        """Starts on the draws, and returns a function that waits for the answers.

        That function may be called after the next step has begun, but must be before the next `draw`.
        """

    def row(self, index: int) -> NDArray[np.float32]:
        """One whole row on the host, to be read only, and only until the next call."""

    def rows(self, count: int) -> NDArray[np.float32]:
        """Likewise, the first `count` rows."""


class Backend(Protocol):
    capacity: Capacity
    description: str
    memory_bytes: int
    """What it has taken of its device's memory, or will once its pools are full."""
    runs_ahead: bool
    """Whether `run` only queues a step. If so, the next step may hold placeholders for this one's tokens."""

    def run(self, step: Step) -> Logits: ...

    def encode_image(self, inputs: dict[str, NDArray[np.float32]]) -> Future[NDArray[np.float32]]:
        """Starts the vision graph, if the bundle has one. It runs beside the steps, on one image at a time."""

    def close(self) -> None: ...
