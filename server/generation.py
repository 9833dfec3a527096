"""The HTTP response that runs a request's jobs, whole or streamed, and ends them when the client leaves."""

from __future__ import annotations

import asyncio
import time

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..runtime.frontend.output_collector import Transcript
from .engine.client import EngineClient
from .errors import error_body, error_response, json_response
from .http.backpressure import mark_prepared
from .monitoring.metrics import Metrics
from .monitoring.request_log import RequestRecord, log_fault, record_of
from .openai.replies import Json, ReplyFormat

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


class GenerationResponse(Response):
    def __init__(self, engine: EngineClient, metrics: Metrics, reply: ReplyFormat) -> None:
        super().__init__()
        self._engine = engine
        self._metrics = metrics
        self._reply = reply
        self._unfinished = len(reply.transcripts)
        self._with_news: dict[int, Transcript] = {}
        self._error: str | None = None
        self._wake = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = record_of(scope)
        tasks = []
        try:
            for transcript in self._reply.transcripts:
                self._engine.start(transcript, request, self._on_news)
            mark_prepared(scope)
            answer = self._stream if self._reply.request.stream else self._answer_whole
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
            for transcript in self._reply.transcripts:
                self._engine.stop(transcript)
            self._record(request)

    def _record(self, request: RequestRecord) -> None:
        outcome = "failed" if self._error is not None else "aborted" if self._unfinished else "finished"
        self._metrics.outcomes[outcome] += 1
        if outcome == "finished":
            self._metrics.request_time.observe(time.monotonic() - request.arrived)
        usage = self._reply.usage()
        counts = f"{usage['prompt_tokens']} prompt tokens, {usage['completion_tokens']} generated"
        request.outcome = f"{self._reply.id} {outcome}: {counts}"

    @property
    def _done(self) -> bool:
        return self._unfinished == 0 or self._error is not None

    def _on_news(self, transcript: Transcript) -> None:
        self._with_news[transcript.job.id] = transcript
        if transcript.done:
            self._unfinished -= 1
            self._error = self._error or transcript.error
        if self._reply.request.stream or self._done:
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
            last = _events([error_body(500, self._error)])
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})

    async def _stream_until_done(self, send: Send) -> bytes:
        """Returns the last events, unsent."""
        chunks = self._reply.opening_chunks()
        while not self._done:
            if chunks:
                await send({"type": "http.response.body", "body": _events(chunks), "more_body": True})
            await self._wake.wait()
            self._wake.clear()
            # All that arrived while the client was slow to read leaves as one chunk.
            chunks = self._new_chunks()
        chunks += self._new_chunks()
        chunks += self._reply.closing_chunks() if self._error is None else [error_body(500, self._error)]
        return _events(chunks)

    def _new_chunks(self) -> list[Json]:
        chunks = [
            chunk for transcript in self._with_news.values() for chunk in self._reply.chunks(transcript)
        ]
        self._with_news.clear()
        return chunks


def _events(chunks: list[Json]) -> bytes:
    events = b"".join(b"data: " + msgspec.json.encode(chunk) + b"\n\n" for chunk in chunks)
    if not events.isascii():
        # Legal inside JSON, but some clients split lines at them.
        for separator in "\x85\u2028\u2029":
            events = events.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return events


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
