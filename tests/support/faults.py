"""Servers with planted faults. A seed or a prompt sets one off for a request, and a switch for the engine."""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

from .command import serving, wait_for

FAULTY_COMMAND = [sys.executable, "-m", "support.faulty_command"]

BREAKS_DETOKENISING, BREAKS_WRITING, BREAKS_ADDING = 9001, 9002, 9003
SLOW_TO_WRITE, SLOW_TO_VALIDATE = 9004, "laborious"
BREAKS_STEPS = [11, 13, 17, 19]
BREAKS_TOKENISING, SLOW_TO_TOKENISE = "unspeakable", "ponderous"

# With the switch "slow", this outlasts what a test does meanwhile.
LONG = {"prompt": [5, 6, 7], "max_tokens": 250, "ignore_eos": True, "temperature": 0}


class Switches:
    """hold: steps wait. slow: each takes 0.1 s. fail-steps, lose-device: they raise.

    hold-validating, hold-tokenising, hold-writing: that stage waits, for a request that is marked as slow in it.
    """

    def __init__(self, folder):
        self.folder = Path(folder)
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.env = {"FAULT_SWITCHES": str(folder), "PYTHONPATH": os.pathsep.join(paths)}

    @contextlib.contextmanager
    def on(self, name):
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink()

    def wait_until_reached(self, name):
        wait_for((self.folder / f"reached-{name}").exists, seconds=120)


@contextlib.contextmanager
def faulty_serving(*arguments, env=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        switches = Switches(folder)
        with serving(
            *arguments, "--threads", 1, env={**switches.env, **(env or {})}, command=FAULTY_COMMAND, **options
        ) as server:
            server.switches = switches
            yield server


def events_of(reply):
    """A stream's events, which must end in [DONE] however it went."""
    *events, last = [line[len("data: ") :] for line in reply.text.splitlines() if line.startswith("data: ")]
    assert last == "[DONE]"
    return [json.loads(event) for event in events]


def error_of(reply):
    """The message of a failed reply, streamed or whole."""
    if reply.headers["content-type"].startswith("text/event-stream"):
        error = events_of(reply)[-1]["error"]
    else:
        assert reply.status_code >= 500
        error = reply.json()["error"]
    assert error["type"] == "server_error"
    return error["message"]
