"""The server's end of the link to the engine: sends jobs, and routes each event to its request."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass
from typing import Callable

from ...runtime.frontend.output_collector import OutputCollector
from ...runtime.protocol import Abort, Event, Failed
from ..monitoring.job_meter import JobMeter
from ..monitoring.metrics import Metrics
from ..monitoring.reports import StepStats
from ..monitoring.request_log import RequestRecord, log_fault
from .process import EngineProcess
from .wire import FrameReader, Notice, Report, Status, frame

# At ten a second. Rank 0 gets the time to name the cause itself, or to report after all have been suspended.
_OVERDUE_CHECKS = 20


@dataclass
class _Listener:
    output: OutputCollector
    request: RequestRecord
    on_update: Callable[[OutputCollector], None]
    meter: JobMeter


class EngineClient(asyncio.Protocol):
    def __init__(self, process: EngineProcess, max_queued: int, metrics: Metrics, label: str | None) -> None:
        """`label` is the model's name, if it is from a `models` list."""
        self.label = label
        self._max_num_seqs = self._batch_slots = process.wait_until_ready().capacity.max_num_seqs
        self.failure: str | None = None
        """Why the engine has died."""
        self.refusal: str | None = None
        """Why new jobs fail at once: the engine has died, or a drain has timed out."""
        self._process = process
        self._max_queued = max_queued
        self._metrics = metrics
        self._reader = FrameReader(Notice)
        self._listeners: dict[int, _Listener] = {}
        self._jobs_sent = 0
        self._report_due_since: float | None = None
        self._overdue_checks = 0
        self._closing = False

    async def connect(self) -> None:
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(
            lambda: self, sock=self._process.connection.dup()
        )

    def close(self) -> None:
        self._closing = True
        self._transport.abort()

    @property
    def room(self) -> int:
        """How many more jobs may run or wait. It is less while KV blocks or wide requests limit the batch."""
        return self._batch_slots + self._max_queued - len(self._listeners)

    @property
    def open_image_bytes(self) -> int:
        return sum(listener.output.job.image_bytes for listener in self._listeners.values())

    @property
    def silent_seconds(self) -> float:
        """How long the engine has had work without reporting a step."""
        return 0 if self._report_due_since is None else time.monotonic() - self._report_due_since

    @property
    def is_stalled(self) -> bool:
        return self.silent_seconds > self._process.options.step_timeout

    def check_for_hang(self) -> None:
        """Rank 0 watches the other ranks, and this watches rank 0. An engine of one rank is left to /health."""
        is_overdue = self._process.has_ranks and self.is_stalled
        self._overdue_checks = self._overdue_checks + 1 if is_overdue else 0
        if self._overdue_checks > _OVERDUE_CHECKS:
            self._die(self._process.options.step_timeout_message())

    def start(
        self, output: OutputCollector, request: RequestRecord, on_update: Callable[[OutputCollector], None]
    ) -> None:
        self._listeners[output.job.id] = _Listener(
            output, request, on_update, JobMeter(output, request.arrived)
        )
        if self.refusal:
            self._deliver(Failed(output.job.id, self.refusal))
        else:
            self._send(output.job)
            self._jobs_sent += 1
            self._metrics.unread_jobs += 1

    def stop(self, output: OutputCollector) -> None:
        """Aborts the job, which frees its KV blocks. Does nothing if it is done."""
        if self._listeners.pop(output.job.id, None):
            self._send(Abort(output.job.id))

    def fail_all(self, message: str) -> None:
        self.refusal = message
        for job in list(self._listeners):
            self._deliver(Failed(job, message))

    def data_received(self, data: bytes) -> None:
        for notice in self._reader.feed(data):
            if isinstance(notice, Report):
                self._on_report(notice)
            elif isinstance(notice, Status):
                self._on_status(notice)
            else:
                self._die(notice.message)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._closing and not self.failure:
            self._die(self._process.cause_of_death())

    def _die(self, message: str) -> None:
        self.failure = f"{self.label}: {message}" if self.label else message
        self.fail_all(self.failure)

    def _send(self, command: object) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(command))
            if self._report_due_since is None:
                self._report_due_since = time.monotonic()

    def _on_status(self, status: Status) -> None:
        self._metrics.load = status.load
        self._metrics.unread_jobs = self._jobs_sent - status.jobs_read

    def _on_report(self, report: Report) -> None:
        now = time.monotonic()
        self._on_status(report.status)
        load = report.status.load
        stats = StepStats(load, began_at=now - report.seconds, ended_at=now)
        jobs_before = len(self._listeners)
        for event in report.events:
            # A job that has been stopped can still get events, until the engine receives its Abort.
            if listener := self._listeners.get(event.job):
                self._deliver(event)
                listener.meter.measure(event, stats)
        # Jobs that ended in this step held a batch slot too.
        in_step = load.running + jobs_before - len(self._listeners)
        self._batch_slots = min(max(in_step, 1), self._max_num_seqs) if load.waiting else self._max_num_seqs
        self._report_due_since = now if load.running or load.waiting or self._listeners else None
        # Queued behind the streams that were just woken, so that metrics never delay a token.
        asyncio.get_running_loop().call_soon(self._metrics.record_step, stats)

    def _deliver(self, event: Event) -> None:
        listener = self._listeners[event.job]
        output = listener.output
        try:
            abort = output.feed(event)
        except Exception as error:  # whatever it was, it must end this request only
            log_fault(listener.request.id, error)
            output.feed(Failed(event.job, f"Detokenising failed: {error}"))
            abort = Abort(event.job)
        if abort:
            self._send(abort)
        if output.done:
            del self._listeners[event.job]
        listener.on_update(output)
