"""The entry point: parses the command line, and turns errors into messages."""

from __future__ import annotations

import signal
import sys

from ..runtime.errors import EngineboxError
from ..runtime.util.logs import configure_logging
from ..runtime.util.signals import on_termination
from .arguments import command_module, parse


def main() -> None:
    configure_logging()
    # As an exception, so that half-made folders and child processes are cleaned up.
    on_termination(lambda number, _: sys.exit(128 + number))
    try:
        command, given = parse(sys.argv[1:])
        command_module(command).run(given)
    except EngineboxError as error:
        sys.exit(f"enginebox: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
