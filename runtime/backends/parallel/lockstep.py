"""The backend of a model that is split over ranks: rank 0's own, with every step sent to the others first.

The ranks meet in the graph's AllReduce nodes, and nowhere else, so nothing comes back from them. Only rank 0 embeds
tokens, encodes images and has logits. The others therefore need no drawn tokens, and can run ahead as it does.
"""

from __future__ import annotations

import dataclasses
import logging
import os
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, ContextManager

from ...bundle.bundle import Bundle
from ...options import Capacity, EngineOptions
from ...util.logs import describe_fault
from ...util.machine import usable_cores
from ...util.signals import interrupts_deferred
from ..interface import Logits
from ..step import Step
from .leader import Leader
from .opening import open_rank
from .placement import Placement, numa_nodes, pinned, place_ranks

if TYPE_CHECKING:
    from concurrent.futures import Future

    import numpy as np
    from numpy.typing import NDArray

    from ...sampling.draws import Drawn, Draws

logger = logging.getLogger(__name__)


class LockstepBackend:
    def __init__(
        self, bundle: Bundle, options: EngineOptions, on_failure: Callable[[str], None] | None = None
    ) -> None:
        size = bundle.manifest.tensor_parallel_size
        placements = [Placement()] * size
        if bundle.manifest.target == "cpu":
            nodes = numa_nodes(os.sched_getaffinity(0))
            placements = place_ranks(size, options.threads or usable_cores(), nodes)
        self._cpus = placements[0].cpus
        self._leader = leader = Leader(size, on_failure)
        # Also for an LLM that is dropped without being closed.
        self._close_ranks = weakref.finalize(self, leader.close)
        self._within_timeout = partial(leader.limited, options.step_timeout, options.step_timeout_message())

        own = None
        try:
            leader.send((bundle.path, options, placements))
            with pinned(self._cpus):
                self._own = own = open_rank(bundle, placements[0].applied_to(options), leader)
            self.capacity = _smallest(leader.exchange(own.capacity))
        except BaseException:
            try:
                leader.check()  # another rank's failure is the cause of this one's
            finally:
                self._close_ranks()
                if own:
                    own.close()
            raise
        self.runs_ahead = own.runs_ahead
        self.memory_bytes = own.memory_bytes
        self.description = f"{size} ranks, each on {own.description}"

    def run(self, step: Step) -> Logits:
        without_images = step if step.image_rows is None else dataclasses.replace(step, image_rows=None)
        logits = self._on_every_rank("run", own=step, theirs=without_images)
        return _WatchedLogits(logits, self._within_timeout)

    def encode_image(self, inputs: dict[str, NDArray[np.float32]]) -> Future[NDArray[np.float32]]:
        return self._own.encode_image(inputs)

    def close(self) -> None:
        self._close_ranks()
        self._own.close()

    def _on_every_rank(self, method: str, own: Any, theirs: Any) -> Any:
        """Any fault is fatal. The ranks may have stopped at different nodes, so they cannot try again."""
        with interrupts_deferred(), self._within_timeout(), pinned(self._cpus):
            try:
                self._leader.send((method, theirs))
                return getattr(self._own, method)(own)
            except BaseException as error:
                self._leader.check()
                logger.error("Rank 0 failed: %s", describe_fault(error))
                self._leader.fail(f"Rank 0 failed: {type(error).__name__}: {error}")
                raise


class _WatchedLogits:
    """On a GPU, it is only here that rank 0 waits for the step, and so for the other ranks."""

    def __init__(self, logits: Logits, within_timeout: Callable[[], ContextManager[None]]) -> None:
        self._logits = logits
        self._within_timeout = within_timeout

    def draw(self, draws: Draws) -> Callable[[], Drawn]:
        return partial(self._watched, self._watched(self._logits.draw, draws))

    def row(self, index: int) -> NDArray[np.float32]:
        return self._watched(self._logits.row, index)

    def rows(self, count: int) -> NDArray[np.float32]:
        return self._watched(self._logits.rows, count)

    def _watched(self, call: Callable[..., Any], *arguments: Any) -> Any:
        with self._within_timeout():
            return call(*arguments)


def _smallest(capacities: list[Capacity]) -> Capacity:
    """Blocks have the same numbers on every rank, so the engine uses only those that all have."""
    return Capacity(*map(min, zip(*map(dataclasses.astuple, capacities))))
