"""The entry point: parses the command line, and turns errors into messages."""

from __future__ import annotations

import importlib
import signal
import sys

from ..runtime.errors import EngineboxError
from ..runtime.logs import configure_logging
from .arguments import parse


def main() -> None:
    configure_logging()
    # As an exception, so that half-made folders and child processes are cleaned up.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        command, settings = parse(sys.argv[1:])
        # Each command imports only what it needs.
        importlib.import_module(f"{__package__}.{command}_command").run(settings)
    except EngineboxError as error:
        sys.exit(f"enginebox: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
