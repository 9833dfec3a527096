"""Calls one of our functions in a child process, and brings back its result or its error."""

from __future__ import annotations

import contextlib
import importlib
import json
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from ..errors import EngineboxError
from .child import python_command
from .logs import configure_logging

_STANDARD_ERROR = 2
_CLEAN_UP_SECONDS = 5


def call_in_child(task: str, function: str, *arguments: str) -> str:
    """`function` is "module:name", and takes and returns text. `task` names the work in error messages.

    The child's log and progress bars go to this process's standard error.
    """
    with tempfile.TemporaryDirectory() as scratch:
        outcome_file = Path(scratch, "outcome.json")
        status = _run(python_command(__name__, str(outcome_file), task, function, *arguments))
        outcome = json.loads(outcome_file.read_bytes()) if outcome_file.exists() else None
    if outcome is None and status == -signal.SIGKILL:
        raise EngineboxError(
            f"{task} was killed, most likely for lack of host memory. Free some, or add swap."
        )
    if outcome is None:
        raise EngineboxError(f"{task} crashed with status {status}.")
    if "error" in outcome:
        raise EngineboxError(outcome["error"])
    return outcome["result"]


def _run(command: list[str]) -> int:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=_STANDARD_ERROR) as child:
        try:
            return child.wait()
        finally:
            child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_CLEAN_UP_SECONDS)
            child.kill()


def main(outcome_file: str, task: str, function: str, *arguments: str) -> None:
    """The child's side."""
    configure_logging()
    # As an exception, so that half-made folders are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    module, name = function.split(":")
    try:
        outcome = {"result": getattr(importlib.import_module(module), name)(*arguments)}
    except EngineboxError as error:
        outcome = {"error": str(error)}
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        outcome = {"error": f"{task} failed: {type(error).__name__}: {error} (in {place})"}
    Path(outcome_file).write_text(json.dumps(outcome))
