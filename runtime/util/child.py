"""Child processes that run our own code and never outlive their parent."""

from __future__ import annotations

import gc
import importlib
import json
import os
import signal
import sys
import threading

_BOOTSTRAP = (
    f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {__name__} as child; child.run()"
)


def python_command(module: str, *arguments: str) -> list[str]:
    """Runs `module.main(*arguments)`. Give the child a pipe as standard input, and keep that open."""
    # The parent's import path, so that the child finds the same code whatever folder it starts in.
    return [sys.executable, "-c", _BOOTSTRAP, json.dumps(sys.path), module, *arguments]


def run() -> None:
    # A terminal or a service manager signals the whole group. When to stop is the parent's decision.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    module, *arguments = sys.argv[2:]
    gc.disable()  # imports make little garbage, and looking for it is slow
    main = importlib.import_module(module).main
    gc.enable()
    main(*arguments)


def _exit_with_parent() -> None:
    # The pipe closes however the parent ends, SIGKILL included.
    while os.read(0, 1):
        pass
    os._exit(1)
