"""The entry point: parses the command line, and turns errors into messages."""

from __future__ import annotations

import logging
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
        with logs_held_back():
            command, given = parse(sys.argv[1:])
            if command == "serve":
                set_log_format(given.log_format)
        command_module(command).run(given)
    except EngineboxError as error:
        if not logs_are_json():
            sys.exit(f"enginebox: {error}")
        logger.error("%s", error)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
