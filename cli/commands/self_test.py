"""`enginebox doctor --self-test`: builds and runs a tiny model, and prints a report to paste into a bug."""

from __future__ import annotations

import contextlib
import io
import os
import platform
import re
import tempfile
import textwrap
import time

from ...runtime.backends.tensorrt.first_load import driver_version
from ...runtime.errors import EngineboxError
from ...runtime.util.child_call import call_in_child
from ..models.targets import default_target
from ..settings.fields import Settings
from . import doctor

_STEPS = ("build", "check", "generate")


def run(settings: Settings) -> None:
    """Each step runs in a child process, so that even a crash becomes a line of the report."""
    failed = None if _report_setup(settings) else "setup"
    with tempfile.TemporaryDirectory(prefix="enginebox-self-test-") as folder:
        for name in _STEPS:
            if failed:
                _report_step(name, "not run")
            elif not _run_step(name, folder):
                failed = name
    if failed:
        raise EngineboxError(
            f"The self-test failed at the step '{failed}'. Put the whole report in a bug report."
        )
    print("\nThe self-test passed.")


def _report_setup(settings: Settings) -> bool:
    problem = None
    with contextlib.redirect_stdout(io.StringIO()) as doctor_said:
        try:
            doctor.run(settings)
        except EngineboxError as error:
            problem = str(error)
        except Exception as error:  # a broken library can raise anything on import
            problem = f"{type(error).__name__}: {error}"
    _print(
        f"System: {platform.platform()}\nNVIDIA kernel module: {driver_version()}\n\n{doctor_said.getvalue()}"
    )
    _report_step("setup", "ok" if problem is None else f"FAILED: {problem}")
    return problem is None


def _run_step(name: str, folder: str) -> bool:
    target, _ = default_target()
    began = time.monotonic()
    try:
        found = call_in_child("The step", f"{__package__}.self_test_steps:run_step", name, folder, target)
    except EngineboxError as error:
        _report_step(name, f"FAILED: {error}")
        return False
    _report_step(name, f"ok in {time.monotonic() - began:.0f} s: {found}")
    return True


def _report_step(name: str, outcome: str) -> None:
    margin = f"{name:<10}"
    _print(margin + textwrap.indent(outcome, " " * len(margin)).lstrip())


def _print(text: str) -> None:
    """Hides the home folder's path, which usually holds the user's name, since the report may be made public."""
    home = os.path.expanduser("~").rstrip("/")
    print(re.sub(rf"(?<![\w/]){re.escape(home)}\b", "~", text) if home else text, flush=True)
