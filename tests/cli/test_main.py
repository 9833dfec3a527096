"""What every command does alike."""

import os
import signal
import subprocess

import pytest

from support.command import COMMAND


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_has_closed_the_pipe_ends_the_command_quietly(tiny_bundle, unbuffered):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as closed_pipe:
        result = subprocess.run(
            [*COMMAND, "inspect", tiny_bundle],
            stdout=closed_pipe,
            stderr=subprocess.PIPE,
            env={**os.environ, "PYTHONUNBUFFERED": unbuffered},
            timeout=60,
        )
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")
