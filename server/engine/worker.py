"""The engine's process. It has its own interpreter, so that HTTP and detokenising never delay a step."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import selectors
import socket
import threading
import time
from collections import deque
from functools import partial
from typing import Any, Iterator

import msgspec

from ...runtime.backends import Backend, open_backend
from ...runtime.bundle.bundle import Bundle
from ...runtime.bundle.manifest import Manifest
from ...runtime.engine.drafts.speculation import Proposer
from ...runtime.engine.engine import Engine
from ...runtime.errors import DeviceError, EngineboxError
from ...runtime.frontend.admission import Admission
from ...runtime.options import EngineOptions
from ...runtime.protocol import Abort, Event, Failed, Job
from ...runtime.sampling.params import SamplingParams
from ...runtime.util.logs import configure_logging, describe_fault
from .wire import Command, Fatal, FrameReader, Ready, Report, Status, frame

logger = logging.getLogger(__name__)

_READ_BYTES = 1 << 18
_MIN_INTAKE_SECONDS = 0.005


class Link:
    """The socket to the server. Sending never waits: what does not fit now goes out later."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._reader = FrameReader(Command)
        self._commands: deque[Command] = deque()
        self._unsent = bytearray()
        self._sending = threading.RLock()

    def send(self, message: Any) -> None:
        with self._sending:
            self._unsent += frame(message)
            self._flush()

    def send_last(self, message: Any) -> None:
        """From any thread."""
        with self._sending:
            self._connection.setblocking(True)
            self.send(message)

    def receive(self, wait: bool, seconds: float) -> Iterator[Command]:
        """The commands that have come, until `seconds` have gone on reading and handling them."""
        while wait and not self._read():
            with (
                selectors.PollSelector()
            ) as selector:  # unlike epoll, it costs no descriptor to open and close
                selector.register(
                    self._connection, selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unsent else 0)
                )
                selector.select()
            self._flush()
        deadline = time.monotonic() + seconds
        while self._read():
            yield self._commands.popleft()
            if time.monotonic() > deadline:
                return

    def _flush(self) -> None:
        with self._sending, contextlib.suppress(BlockingIOError):
            while self._unsent:
                del self._unsent[: self._connection.send(self._unsent)]

    def _read(self) -> bool:
        """Returns whether a command is ready."""
        with contextlib.suppress(BlockingIOError):
            while not self._commands:
                data = self._connection.recv(_READ_BYTES)
                if not data:
                    raise ConnectionResetError
                self._commands += self._reader.feed(data)
        return bool(self._commands)


def main(descriptor: str, bundle_path: str, options_json: str) -> None:
    configure_logging()
    link = Link(socket.socket(fileno=int(descriptor)))
    options = msgspec.json.decode(options_json, type=EngineOptions)
    with contextlib.suppress(ConnectionError):  # the server has gone, which is how this process ends
        try:
            bundle = Bundle.read(bundle_path)  # the server has checked its files
            _ = bundle.tokenizer_json  # read now, for the first grammar
            draft_model = None
            if options.has_draft_model:
                from ...runtime.engine.drafts.loading import open_draft_model

                draft_model, options = open_draft_model(bundle, options)
            run(link, open_backend(bundle, options, partial(_give_up, link)), bundle, options, draft_model)
        except ConnectionError:
            raise
        except EngineboxError as error:
            link.send_last(Fatal(str(error)))
        except Exception as error:
            logger.exception("The engine failed")
            link.send_last(Fatal(f"The engine failed: {type(error).__name__}: {error}"))


def run(
    link: Link, backend: Backend, bundle: Bundle, options: EngineOptions, draft_model: Proposer | None
) -> None:
    engine = Engine(backend, bundle, options, draft_model)
    _warm_up(engine, backend, bundle.manifest)
    gc.freeze()  # these objects live until exit, so the garbage collector need not scan them again
    link.send(Ready(backend.capacity, backend.description))
    step_seconds = 0.0
    jobs_read = 0

    def status() -> Status:
        return Status(engine.load(), jobs_read)

    while True:
        events: list[Event] = []
        # A flood of jobs is taken in over several steps, so that running streams keep half of their speed.
        for command in link.receive(not engine.busy, max(step_seconds, _MIN_INTAKE_SECONDS)):
            if isinstance(command, Job):
                jobs_read += 1
                events += _add(engine, command)
            else:
                engine.abort(command)
        began = time.monotonic()
        events += engine.step(on_admission=lambda: link.send(status()))
        step_seconds = time.monotonic() - began
        link.send(Report(events, status(), step_seconds))


def _give_up(link: Link, message: str) -> None:
    """A rank has failed. The main thread may be waiting for a request, or be stuck in a driver."""
    with contextlib.suppress(ConnectionError):
        link.send_last(Fatal(message))
    os._exit(1)


def _add(engine: Engine, job: Job) -> list[Event]:
    try:
        engine.add(job)
    except DeviceError:
        raise
    except Exception as error:  # whatever it was, it must end this request only
        logger.error("A job could not be added: %s", describe_fault(error))
        engine.abort(Abort(job.id))
        return [Failed(job.id, f"The engine could not take this request: {error}")]
    return []


def _warm_up(engine: Engine, backend: Backend, manifest: Manifest) -> None:
    """Pages the weights in, and shows any fault before the server says that it is ready."""
    if backend.capacity.max_model_len > 1:
        engine.add(Admission(manifest, backend.capacity).admit([0], SamplingParams(max_tokens=1)))
    while engine.busy:
        for event in engine.step():
            if isinstance(event, Failed):
                raise EngineboxError(f"The model cannot run: {event.message}")
