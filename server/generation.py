"""The HTTP response that runs a request's jobs, whole or streamed, and ends them when the client leaves."""

from __future__ import annotations

import asyncio
from typing import Callable

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..runtime.transcript import Transcript
from .engine_client import EngineClient
from .errors import error_body, json_response
from .replies import Json, ReplyFormat

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


class GenerationResponse(Response):
    def __init__(
        self, engine: EngineClient, reply: ReplyFormat, on_end: Callable[[ReplyFormat], None]
    ) -> None:
        super().__init__()
        self._engine = engine
        self._reply = reply
        self._on_end = on_end
        self._unfinished = len(reply.transcripts)
        self._with_news: dict[int, Transcript] = {}
        self._error: str | None = None
        self._wake = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for transcript in self._reply.transcripts:
            self._engine.start(transcript, self._on_news)
        answering = (
            self._stream(send) if self._reply.request.stream else self._answer_whole(scope, receive, send)
        )
        tasks = [asyncio.ensure_future(answering), asyncio.ensure_future(_until_disconnect(receive))]
        try:
            finished, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in finished:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            for transcript in self._reply.transcripts:
                self._engine.stop(transcript)
            self._on_end(self._reply)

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
            response = json_response(error_body(500, self._error), 500)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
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
        await send({"type": "http.response.body", "body": _events(chunks) + b"data: [DONE]\n\n"})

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
