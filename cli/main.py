"""The entry point: parses the command line, and turns errors into messages."""

from __future__ import annotations

import logging
import os
import signal
import sys

from ..runtime.errors import EngineboxError
from ..runtime.util.logs import configure_logging, logs_are_json, logs_held_back, set_log_format
from ..runtime.util.signals import on_termination
from .arguments import command_module, parse

logger = logging.getLogger(__name__)


def main() -> None:
    configure_logging()
    # As an exception, so that half-made folders and child processes are cleaned up.
    on_termination(lambda number, _: sys.exit(128 + number))
    try:
        _run(sys.argv[1:])
    except EngineboxError as error:
        if not logs_are_json():
            sys.exit(f"enginebox: {error}")
        logger.error("%s", error)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Without this, Python's flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)


def _run(arguments: list[str]) -> None:
    try:
        with logs_held_back():
            command, given = parse(arguments)
            if command == "serve":
                set_log_format(given.log_format)
        command_module(command).run(given)
    finally:
        print(end="", flush=True)  # so that a closed pipe shows now, and not at exit
