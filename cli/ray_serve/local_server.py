"""The `enginebox serve` that a replica runs on loopback, as a child that cannot outlive it."""

from __future__ import annotations

import dataclasses
import json
import os
import subprocess
import sys
import tempfile

from ...runtime.errors import EngineboxError
from ...runtime.util.child import python_command
from ...runtime.util.logs import configure_logging, set_log_format
from ...server.http.listener import bind, url_of
from ...server.responses.ids import REPLICA_VARIABLE
from ..commands import serve
from ..settings.fields import Settings

# A variable, because other users can read a command line and the settings hold the API key.
_SETTINGS_VARIABLE = "_ENGINEBOX_SETTINGS"


class LocalServer:
    def __init__(self, settings: Settings, replica: str) -> None:
        # Bound but not listening: that keeps the port from others, and still lets the child bind it.
        self._reservation = bind("127.0.0.1", 0)
        self.url = url_of(self._reservation, secure=False)
        host, port = self._reservation.getsockname()
        encoded = json.dumps(dataclasses.asdict(dataclasses.replace(settings, host=host, port=port)))

        self._complaint = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            python_command(__name__, str(self._complaint.fileno())),
            stdin=subprocess.PIPE,
            pass_fds=[self._complaint.fileno()],
            env={**os.environ, _SETTINGS_VARIABLE: encoded, REPLICA_VARIABLE: replica},
        )

    def why_it_ended(self) -> str:
        self._complaint.seek(0)
        return self._complaint.read().decode() or f"The server ended with status {self.process.returncode}."


def main(complaint_descriptor: str) -> None:
    configure_logging()
    settings = Settings(**json.loads(os.environ.pop(_SETTINGS_VARIABLE)))
    set_log_format(settings.log_format)
    try:
        serve.run(settings)
    except EngineboxError as error:
        os.write(int(complaint_descriptor), str(error).encode(errors="replace"))
        sys.exit(1)
