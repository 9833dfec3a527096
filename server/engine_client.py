"""The event loop's end of the link to the engine: sends jobs, and hands each event to its request."""

from __future__ import annotations

import asyncio
import logging
from typing import Callable

from ..runtime.messages import Abort, Event, Failed, Load
from ..runtime.transcript import Transcript
from .engine_process import EngineProcess
from .wire import FrameReader, Notice, Report, frame

logger = logging.getLogger(__name__)


class EngineClient(asyncio.Protocol):
    def __init__(self, process: EngineProcess, on_failure: Callable[[], None]) -> None:
        self.load = Load()
        self.failure: str | None = None
        self._process = process
        self._on_failure = on_failure
        self._reader = FrameReader(Notice)
        self._listeners: dict[int, tuple[Transcript, Callable[[Transcript], None]]] = {}
        self._closing = False

    async def connect(self) -> None:
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(
            lambda: self, sock=self._process.connection.dup()
        )

    def close(self) -> None:
        self._closing = True
        self._transport.abort()

    def start(self, transcript: Transcript, on_news: Callable[[Transcript], None]) -> None:
        self._listeners[transcript.job.id] = transcript, on_news
        if self.failure:
            self._deliver(Failed(transcript.job.id, self.failure))
        else:
            self._send(transcript.job)

    def stop(self, transcript: Transcript) -> None:
        """Frees whatever the job still holds. Harmless once it is done."""
        if self._listeners.pop(transcript.job.id, None):
            self._send(Abort(transcript.job.id))

    def data_received(self, data: bytes) -> None:
        for notice in self._reader.feed(data):
            if isinstance(notice, Report):
                self.load = notice.load
                for event in notice.events:
                    self._deliver(event)
            else:
                self._fail(notice.message)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._closing and not self.failure:
            self._fail(self._process.cause_of_death())

    def _send(self, command: object) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(command))

    def _deliver(self, event: Event) -> None:
        listener = self._listeners.get(event.job)
        if listener is None:
            return  # stopped, but the engine had not heard yet
        transcript, on_news = listener
        try:
            abort = transcript.feed(event)
        except Exception as error:  # whatever it was, it must end this request only
            logger.exception("Detokenising failed")
            transcript.feed(Failed(event.job, f"Detokenising failed: {error}"))
            abort = Abort(event.job)
        if abort:
            self._send(abort)
        if transcript.done:
            del self._listeners[event.job]
        on_news(transcript)

    def _fail(self, message: str) -> None:
        self.failure = message
        for job in list(self._listeners):
            self._deliver(Failed(job, message))
        self._on_failure()
