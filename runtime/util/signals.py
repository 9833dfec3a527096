"""Signals that ask a process to end."""

from __future__ import annotations

import contextlib
import signal
import threading
from typing import Any, Callable, Iterator


def on_termination(handler: Callable[[int, Any], None]) -> None:
    """SIGTERM, and the SIGHUP of a terminal that closes, unless nohup has said to ignore that."""
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, handler)


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Ctrl-C takes effect on leaving, for work that must not stop half way."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[tuple[int, Any]] = []
    signal.signal(signal.SIGINT, lambda number, frame: caught.append((number, frame)))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
