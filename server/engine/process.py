"""Starts and stops the engine's process."""

from __future__ import annotations

import os
import signal
import socket
import subprocess

import msgspec

from ...runtime.bundle.bundle import Bundle
from ...runtime.errors import EngineboxError
from ...runtime.options import EngineOptions
from ...runtime.util.child import python_command
from .wire import FrameReader, Notice, Ready

_EXIT_SECONDS = 2


class EngineProcess:
    """The child loads the model in the background. `wait_until_ready` blocks until it has."""

    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        self.connection, theirs = socket.socketpair()
        with theirs:
            arguments = str(theirs.fileno()), str(bundle.path), msgspec.json.encode(options).decode()
            command = python_command(f"{__package__}.worker", *arguments)
            # The engine has no use for NumPy's BLAS, whose threads would spin while the model loads.
            environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ}
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], env=environment
            )
        self._ready: Ready | None = None
        self.pid = self._process.pid
        self.options = options
        self.has_ranks = bundle.manifest.tensor_parallel_size > 1

    def wait_until_ready(self) -> Ready:
        self._ready = self._ready or self._read_ready()
        return self._ready

    def _read_ready(self) -> Ready:
        reader = FrameReader(Notice)
        while data := self.connection.recv(1 << 16):
            for notice in reader.feed(data):
                if isinstance(notice, Ready):
                    return notice
                raise EngineboxError(notice.message)
        raise EngineboxError(self.cause_of_death())

    def cause_of_death(self) -> str:
        try:
            status = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "The engine process closed its connection."
        if status == -signal.SIGKILL:
            return "The engine process was killed. If memory ran out, lower --kv-cache-tokens or use a smaller model."
        if status == -signal.SIGBUS:
            return (
                "The engine process could not read a mapped file: the bundle was overwritten, or its disk failed. "
                "Start again. To update a bundle, put the new one in another folder."
            )
        return f"The engine process ended with status {status}."

    def __enter__(self) -> EngineProcess:
        return self

    def __exit__(self, *_: object) -> None:
        # The engine has no state to save, so it is simply killed.
        with self.connection, self._process:
            self._process.kill()
