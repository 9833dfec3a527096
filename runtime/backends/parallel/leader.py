"""Rank 0's side: starts the other ranks' processes, talks to them, and ends them all when one fails."""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
import signal
import subprocess
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from multiprocessing import connection
from typing import Any, Callable, Iterator

from ...errors import DeviceError, EngineboxError
from ...util.child import python_command
from .ranks import Ranks, Value

_TICK_SECONDS = 0.25
_EXIT_SECONDS = 5
_MFD_CLOEXEC = 1


class _Process:
    """Another rank's. Its lifeline carries nothing but its last words, and closes however it ends."""

    def __init__(self, rank: int, size: int, memory_file: int) -> None:
        self._rank = rank
        self.link, their_link = connection.Pipe()
        self.lifeline, their_lifeline = connection.Pipe(duplex=False)
        with their_link, their_lifeline:
            descriptors = their_link.fileno(), their_lifeline.fileno(), memory_file
            self._process = subprocess.Popen(
                python_command(f"{__package__}.follower", *map(str, (rank, size, *descriptors))),
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
            )

    def cause_of_death(self) -> str:
        with contextlib.suppress(EOFError, OSError):
            return self.lifeline.recv()
        status = self._wait()
        if status == -signal.SIGKILL:
            return f"Rank {self._rank} was killed. If memory ran out, lower --kv-cache-tokens or use a smaller model."
        return f"Rank {self._rank} ended with status {status}."

    def kill(self) -> None:
        """A rank has no state to save."""
        self._process.kill()

    def close(self) -> None:
        self._wait()
        self.link.close()
        assert self._process.stdin
        self._process.stdin.close()

    def _wait(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in a driver
            self._process.wait(_EXIT_SECONDS)
        return self._process.returncode


@dataclass
class _Limit:
    seconds_left: float
    message: str


class Leader(Ranks):
    """A thread of its own watches the ranks, so a failure shows while the engine is idle, or stuck in a step."""

    def __init__(self, size: int, on_failure: Callable[[str], None] | None) -> None:
        self.size = size
        self.memory_file = _memory_file()
        self._on_failure = on_failure
        self._processes: list[_Process] = []
        self._limit: _Limit | None = None
        self._on_end: list[Callable[[], None]] = []
        self._ending = threading.RLock()
        self._has_ended = threading.Event()
        self._reason = ""

        started: Future[None] = Future()
        watcher = threading.Thread(target=self._start_and_watch, args=[started], name="ranks", daemon=True)
        try:
            watcher.start()
            started.result()
        except BaseException:
            self.close()
            raise

    def send(self, message: Any) -> None:
        """To all other ranks. It does not wait for them to act on it."""
        pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._talking():
            for process in self._processes:
                process.link.send_bytes(pickled)

    def exchange(self, value: Value) -> list[Value]:
        with self._talking():
            values = [value, *(process.link.recv() for process in self._processes)]
        self.send(values)
        return values

    def led(self, decide: Callable[[Callable[..., Any]], Value], work: Callable[..., Any]) -> Value:
        def work_together(*arguments: Any) -> Any:
            self.first(arguments)
            return work(*arguments)

        decision = decide(work_together)
        self.first(None)
        return self.first(decision)

    def on_end(self, stop_waiting: Callable[[], None]) -> None:
        with self._ending:
            self._on_end.append(stop_waiting)
            self.check()

    @contextlib.contextmanager
    def limited(self, seconds: float, message: str) -> Iterator[None]:
        self.check()
        self._limit = _Limit(seconds, message)
        try:
            yield
        finally:
            self._limit = None
            self.check()  # a wait that was cut short leaves junk, or an error that hides the cause

    def check(self) -> None:
        if self._has_ended.is_set():
            raise DeviceError(self._reason) from None

    def fail(self, message: str) -> None:
        """Only the first failure is reported: any others follow from it."""
        if self._end(message) and self._on_failure:
            self._on_failure(message)

    def close(self) -> None:
        self._end("The ranks have been closed.")
        while self._processes:
            self._processes.pop().close()
        if self.memory_file is not None:
            os.close(self.memory_file)
            self.memory_file = None

    def _end(self, reason: str) -> bool:
        with self._ending:
            if self._has_ended.is_set():
                return False
            self._reason = reason
            self._has_ended.set()
            for stop_waiting in self._on_end:
                stop_waiting()
            self._on_end.clear()
            for process in self._processes:
                process.kill()
            return True

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError) as error:
            self._has_ended.wait(2 * _EXIT_SECONDS)  # the watcher will know why
            self.fail(f"The link to another rank broke: {error!r}")
        self.check()

    def _start_and_watch(self, started: Future[None]) -> None:
        """The kernel kills the ranks when the thread that started them ends, so that has to be this one."""
        try:
            with self._ending:
                for rank in range(1, self.size):
                    assert self.memory_file is not None
                    self._processes.append(_Process(rank, self.size, self.memory_file))
                by_lifeline: dict[Any, _Process] = {process.lifeline: process for process in self._processes}
        except Exception as error:
            started.set_exception(EngineboxError(f"Cannot start {self.size} ranks: {error}"))
            return
        started.set_result(None)

        while not self._has_ended.is_set():
            if cut := connection.wait(list(by_lifeline), _TICK_SECONDS):
                self.fail(by_lifeline[cut[0]].cause_of_death())
            elif limit := self._limit:
                # Counted in ticks, so that time for which all ranks were suspended, as by Ctrl-Z, does not count.
                if limit.seconds_left <= 0:
                    self.fail(limit.message)
                limit.seconds_left -= _TICK_SECONDS


def _memory_file() -> int:
    """It takes no room in /dev/shm, and goes with its last user. Conda's builds of Python lack os.memfd_create."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"enginebox-ranks", _MFD_CLOEXEC)
    if descriptor < 0:
        raise EngineboxError(f"Cannot make memory for the ranks to share: {os.strerror(ctypes.get_errno())}.")
    return descriptor
