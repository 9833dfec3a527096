"""Connects plugins, which belong to the process, with the engine on whose behalf TensorRT calls them.

TensorRT enqueues a plugin on the thread that runs the engine, before `execute_async_v3` returns. So what a plugin
needs is kept by thread, and engines on different threads neither meet nor wait for each other. If a TensorRT ever
did otherwise, its plugins would find no engine, and `LoadedPlan` would report the layers that did not run.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from dataclasses import dataclass
from typing import Any, Callable, Generic, Iterator, Mapping, TypeVar

from .errors import GpuError
from .paged_attention import StepAttention

Note = TypeVar("Note")
Callback = Callable[..., Any]

_MOST_NOTES = 5


@dataclass
class EngineRun:
    """What one run of an engine lends to its plugins."""

    attention: StepAttention | None
    launchers: Mapping[str, Any]
    """By plugin name, what holds each other plugin's kernels and memory. Empty in a warm-up."""
    layers: int = 0
    """How many attention and recurrent layers have run."""


class Mailbox(Generic[Note]):
    """What TensorRT's callbacks leave for its caller. Only the first few are kept, since they name the cause.

    A thread that collects notes gets its own. Those from TensorRT's workers go to whoever collects next.
    """

    def __init__(self) -> None:
        self._thread = threading.local()
        self._unclaimed: list[Note] = []
        self._lock = threading.Lock()

    def claim(self) -> list[Note]:
        """From now on this thread's notes are kept for it alone."""
        own: list[Note] = vars(self._thread).setdefault("notes", [])
        return own

    def post(self, note: Note) -> None:
        with self._lock:
            notes = getattr(self._thread, "notes", self._unclaimed)
            if len(notes) < _MOST_NOTES:
                notes.append(note)

    def collect(self) -> list[Note]:
        own = self.claim()
        with self._lock:
            notes = own + self._unclaimed
            own.clear()
            self._unclaimed.clear()
        return notes


class PluginHost:
    """TensorRT also enqueues plugins by itself, with junk inputs, while it builds and tunes.

    So a plugin computes only inside `using`, and otherwise just zeroes its output.
    """

    def __init__(self) -> None:
        self._thread = threading.local()
        self._failures: Mailbox[tuple[str, BaseException]] = Mailbox()

    @contextlib.contextmanager
    def using(self, attention: StepAttention | None, launchers: Mapping[str, Any]) -> Iterator[EngineRun]:
        self._failures.claim()
        self._thread.run = run = EngineRun(attention, launchers)
        try:
            yield run
        finally:
            self._thread.run = None

    def current_run(self) -> EngineRun | None:
        return getattr(self._thread, "run", None)

    def raise_failure(self) -> None:
        """TensorRT only prints what a callback raises, so call this after each call into it."""
        failures = self._failures.collect()
        if not failures:
            return
        plugin_name, failure = failures[0]
        if isinstance(failure, GpuError) or not isinstance(failure, Exception):
            raise failure
        raise GpuError(f"The {plugin_name} plugin failed: {type(failure).__name__}: {failure}") from failure

    def reporting(self, plugin_name: str) -> Callable[[Callback], Callback]:
        def decorate(callback: Callback) -> Callback:
            @functools.wraps(callback)
            def reported(*arguments: Any) -> Any:
                try:
                    return callback(*arguments)
                except BaseException as error:
                    self._failures.post((plugin_name, error))
                    raise

            return reported

        return decorate
