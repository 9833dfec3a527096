"""The event loop's end of the link to the engine: sends jobs, and hands each event to its request."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass
from typing import Callable

from ...runtime.frontend.output_collector import Transcript
from ...runtime.messages import Abort, Event, Failed, Load, Started, Token
from ..monitoring.metrics import Metrics
from ..monitoring.request_log import RequestRecord, log_fault
from .process import EngineProcess
from .wire import FrameReader, Notice, Report, frame


@dataclass
class _Listener:
    transcript: Transcript
    request: RequestRecord
    on_news: Callable[[Transcript], None]
    last_token_at: float | None = None


class EngineClient(asyncio.Protocol):
    def __init__(self, process: EngineProcess, max_num_seqs: int, metrics: Metrics) -> None:
        self.pid = process.pid
        self.load = Load()
        self.seats = max_num_seqs
        """How many jobs can run at once. Fewer than --max-num-seqs while something else keeps jobs waiting."""
        self.failure: str | None = None
        """Why the engine has died."""
        self.refusal: str | None = None
        """Why jobs now fail at once: that, or the end of a drain."""
        self._process = process
        self._max_num_seqs = max_num_seqs
        self._metrics = metrics
        self._reader = FrameReader(Notice)
        self._listeners: dict[int, _Listener] = {}
        self._report_due_since: float | None = None
        self._closing = False

    async def connect(self) -> None:
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(
            lambda: self, sock=self._process.connection.dup()
        )

    def close(self) -> None:
        self._closing = True
        self._transport.abort()

    @property
    def open_jobs(self) -> int:
        return len(self._listeners)

    @property
    def open_picture_bytes(self) -> int:
        return sum(listener.transcript.job.picture_bytes for listener in self._listeners.values())

    @property
    def silent_seconds(self) -> float:
        """How long the engine has had work without reporting a step."""
        return 0 if self._report_due_since is None else time.monotonic() - self._report_due_since

    def start(
        self, transcript: Transcript, request: RequestRecord, on_news: Callable[[Transcript], None]
    ) -> None:
        self._listeners[transcript.job.id] = _Listener(transcript, request, on_news)
        if self.refusal:
            self._deliver(Failed(transcript.job.id, self.refusal), time.monotonic())
        else:
            self._send(transcript.job)

    def stop(self, transcript: Transcript) -> None:
        """Frees whatever the job still holds. Harmless once it is done."""
        if self._listeners.pop(transcript.job.id, None):
            self._send(Abort(transcript.job.id))

    def fail_all(self, message: str) -> None:
        self.refusal = message
        for job in list(self._listeners):
            self._deliver(Failed(job, message), time.monotonic())

    def data_received(self, data: bytes) -> None:
        for notice in self._reader.feed(data):
            if isinstance(notice, Report):
                self._take(notice)
            else:
                self._die(notice.message)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._closing and not self.failure:
            self._die(self._process.cause_of_death())

    def _die(self, message: str) -> None:
        self.failure = message
        self.fail_all(message)

    def _send(self, command: object) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(command))
            if self._report_due_since is None:
                self._report_due_since = time.monotonic()

    def _take(self, report: Report) -> None:
        now = time.monotonic()
        load = self.load = report.load
        jobs_before = len(self._listeners)
        for event in report.events:
            self._deliver(event, now, report.seconds)
        in_step = load.running + jobs_before - len(self._listeners)
        self.seats = min(max(in_step, 1), self._max_num_seqs) if load.waiting else self._max_num_seqs
        self._report_due_since = now if load.running or load.waiting or self._listeners else None
        self._metrics.step_kv_usage.observe(load.kv_cache_usage)

    def _deliver(self, event: Event, now: float, step_seconds: float = 0) -> None:
        listener = self._listeners.get(event.job)
        if listener is None:
            return  # stopped, but the engine had not heard yet
        transcript = listener.transcript
        if isinstance(event, Token):
            self._count_token(listener, now)
        elif isinstance(event, Started):
            waited = max(now - step_seconds - listener.request.arrived, 0)
            self._metrics.note_start(waited, len(transcript.job.prompt), event.cached_tokens)
        try:
            abort = transcript.feed(event)
        except Exception as error:  # whatever it was, it must end this request only
            log_fault(listener.request.id, error)
            transcript.feed(Failed(event.job, f"Detokenising failed: {error}"))
            abort = Abort(event.job)
        if abort:
            self._send(abort)
        if transcript.done:
            del self._listeners[event.job]
        listener.on_news(transcript)

    def _count_token(self, listener: _Listener, now: float) -> None:
        metrics = self._metrics
        metrics.generated_tokens += 1
        if listener.last_token_at is None:
            metrics.first_token_time.observe(now - listener.request.arrived)
        elif listener.last_token_at != now:  # tokens of one step have no gap between them
            metrics.inter_token_time.observe(now - listener.last_token_at)
        listener.last_token_at = now
