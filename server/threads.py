"""The threads that render and tokenise prompts."""

from __future__ import annotations

import contextlib
import ctypes
import sys

import anyio.to_thread

# Much of their work holds the GIL, so more threads would add memory and delay streams, but no speed.
_THREADS = 6
# The event loop waits this long for a busy thread's GIL, several times for each token. Python's default is 5 ms.
_SWITCH_SECONDS = 0.0005
_M_ARENA_MAX = -8  # from glibc's malloc.h


def limit_threads() -> None:
    """Call it on the event loop, before any request."""
    anyio.to_thread.current_default_thread_limiter().total_tokens = _THREADS
    sys.setswitchinterval(_SWITCH_SECONDS)
    # glibc gives threads a heap each, and every heap keeps its own peak: memory would creep up for hours.
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
