"""The HTTP response that runs a request's jobs, whole or streamed, and aborts them if the client leaves."""

from __future__ import annotations

import asyncio
import time

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...runtime.frontend.output_collector import OutputCollector, total_usage
from ..engine.client import EngineClient
from ..errors import error_response, json_response
from ..monitoring.metrics import Metrics
from ..monitoring.reports import Outcome
from ..monitoring.request_log import RequestRecord, log_fault, record_of
from .backpressure import mark_prepared
from .reply_writer import ReplyWriter

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


class GenerationResponse(Response):
    def __init__(self, engine: EngineClient, metrics: Metrics, reply: ReplyWriter) -> None:
        super().__init__()
        self._engine = engine
        self._metrics = metrics
        self._reply = reply
        self._unfinished = len(reply.outputs)
        self._updated: dict[int, OutputCollector] = {}
        self._error: str | None = None
        self._wake = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = record_of(scope)
        tasks = []
        try:
            for output in self._reply.outputs:
                self._engine.start(output, request, self._on_update)
            mark_prepared(scope)
            answer = self._stream if self._reply.streamed else self._answer_whole
            tasks = [
                asyncio.ensure_future(answer(scope, receive, send)),
                asyncio.ensure_future(_until_disconnect(receive)),
            ]
            finished, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in finished:
                task.result()
        except Exception as error:
            self._error = type(error).__name__
            raise
        finally:
            for task in tasks:
                task.cancel()
            for output in self._reply.outputs:
                self._engine.stop(output)
            self._record(request)

    def _record(self, request: RequestRecord) -> None:
        outcome: Outcome = "aborted" if self._unfinished else "finished"
        if self._error is not None:
            outcome = "failed"
        self._metrics.record_request(outcome, time.monotonic() - request.arrived)
        usage = total_usage(self._reply.outputs)
        counts = f"{usage.prompt_tokens} prompt tokens, {usage.completion_tokens} generated"
        request.outcome = f"{self._reply.id} {outcome}: {counts}"

    @property
    def _done(self) -> bool:
        return self._unfinished == 0 or self._error is not None

    def _on_update(self, output: OutputCollector) -> None:
        self._updated[output.job.id] = output
        if output.done:
            self._unfinished -= 1
            self._error = self._error or output.error
        if self._reply.streamed or self._done:
            self._wake.set()

    async def _answer_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._wake.wait()
        if self._error is None:
            response = json_response(self._reply.whole())
        else:
            response = error_response(503 if self._engine.refusal else 500, self._error)
        await response(scope, receive, send)

    async def _stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        try:
            last = await self._stream_until_done(send)
        except Exception as error:  # the status has gone out, so the stream itself must say that it failed
            log_fault(record_of(scope).id, error)
            self._error = f"Writing the reply failed: {error}"
            last = self._reply.error_events(self._error)
        await send({"type": "http.response.body", "body": last})

    async def _stream_until_done(self, send: Send) -> bytes:
        """Returns the last events without sending them."""
        events = self._reply.opening_events()
        while not self._done:
            if events:
                await send({"type": "http.response.body", "body": events, "more_body": True})
            await self._wake.wait()
            self._wake.clear()
            # If the client was slow to read, all tokens that arrived meanwhile leave as one chunk.
            events = self._new_events()
        events += self._new_events()
        if self._error is not None:
            return events + self._reply.error_events(self._error)
        return events + self._reply.closing_events()

    def _new_events(self) -> bytes:
        events = b"".join(map(self._reply.events, self._updated.values()))
        self._updated.clear()
        return events


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
