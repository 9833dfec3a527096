"""The process of a rank other than 0. It loads its share of the model, and then runs the steps that it is sent."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import logging
import os
import signal
from multiprocessing.connection import Connection
from typing import Any, Callable

from ...bundle.bundle import Bundle
from ...errors import EngineboxError
from ...util.logs import configure_logging, describe_fault
from .opening import open_rank
from .placement import pinned
from .ranks import Ranks, Value

logger = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1


class Follower(Ranks):
    """It keeps no time, and needs no freeing from a wait: rank 0 kills it."""

    def __init__(self, rank: int, size: int, link: Connection, memory_file: int) -> None:
        self.rank, self.size, self.memory_file = rank, size, memory_file
        self._link = link

    def exchange(self, value: Value) -> list[Value]:
        self._link.send(value)
        return self._link.recv()

    def led(self, decide: Callable[[Callable[..., Any]], Value], work: Callable[..., Any]) -> Value:
        while (arguments := self.exchange(None)[0]) is not None:
            work(*arguments)
        decision: Any = self.exchange(None)[0]
        return decision

    def follow(self) -> None:
        bundle_path, options, placements = self._link.recv()
        placement = placements[self.rank]
        with pinned(placement.cpus):
            backend = open_rank(Bundle.read(bundle_path), placement.applied_to(options), self)
            self.exchange(backend.capacity)
            gc.freeze()
            while True:
                method, *arguments = self._link.recv()
                getattr(backend, method)(*arguments)


def main(*arguments: str) -> None:
    rank, size, link, lifeline, memory_file = map(int, arguments)
    # Any child of ours ends when its standard input closes, but a rank that is stopped or stuck would not notice.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    configure_logging()
    logging.getLogger("enginebox").setLevel(logging.WARNING)  # rank 0 says the rest
    with contextlib.suppress(EOFError, ConnectionError):  # rank 0 has gone
        try:
            Follower(rank, size, Connection(link), memory_file).follow()
        except (EOFError, ConnectionError):
            raise
        except EngineboxError as error:
            last_words = f"Rank {rank}: {error}"
        except Exception as error:
            logger.error("Rank %d failed: %s", rank, describe_fault(error))
            last_words = f"Rank {rank} failed: {type(error).__name__}: {error}"
        Connection(lifeline).send(last_words)
    os._exit(1)  # cleaning up could wait for the other ranks
