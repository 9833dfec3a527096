"""Signals that ask a process to end."""

from __future__ import annotations

import signal
from typing import Any, Callable


def on_termination(handler: Callable[[int, Any], None]) -> None:
    """SIGTERM, and the SIGHUP of a terminal that closes, unless nohup has said to ignore that."""
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, handler)
