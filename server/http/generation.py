"""The HTTP response that runs a request's jobs, whole or streamed, and aborts them if the client leaves."""

from __future__ import annotations

import asyncio
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, List, Tuple, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...runtime.frontend.deltas import Delta
from ...runtime.frontend.output_collector import OutputCollector, total_usage
from ..engine.client import EngineClient
from ..monitoring.metrics import Metrics
from ..monitoring.reports import Outcome
from ..monitoring.request_log import Generation, RequestRecord, log_fault, record_of
from .event_stream import EventStream, send_body
from .preparation import current_preparation, until_disconnect
from .reply_writer import ReplyWriter

_Result = TypeVar("_Result")
_Taken = List[Tuple[OutputCollector, List[Delta]]]

# About a millisecond's work. More tokens and logprobs than this are written on a thread.
_MAX_VALUES_ON_THE_LOOP = 2048
_WRITING_THREADS = ThreadPoolExecutor(2, "replies")
_STARTING_SECONDS = 0.001


class GenerationResponse(Response):
    def __init__(self, engine: EngineClient, metrics: Metrics, reply: ReplyWriter) -> None:
        super().__init__()
        self._engine = engine
        self._metrics = metrics
        self._reply = reply
        self._unfinished = len(reply.outputs)
        self._updated: dict[int, OutputCollector] = {}
        self._begun: set[int] = set()
        self._is_detailed = reply.repeats_prompt or any(
            output.job.logprobs is not None for output in reply.outputs
        )
        self._error: str | None = None
        self._wake = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = record_of(scope)
        unenforced = self._reply.outputs[0].unenforced if self._reply.outputs else ()  # all have one grammar
        request.ignored.update({path: path.rpartition(".")[2] for path in unenforced})
        tasks = []
        try:
            await self._start_jobs(request)
            current_preparation.get().end()
            if self._reply.streamed:
                stream = EventStream(send, self._reply.errors.stream_format)
                answers = [self._stream(stream, request), stream.keep_alive()]
            else:
                answers = [self._answer_whole(send)]
            tasks = [asyncio.ensure_future(each) for each in (*answers, until_disconnect(receive))]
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

    async def _start_jobs(self, request: RequestRecord) -> None:
        """Sending thousands of prompts takes long enough that other streams must get turns."""
        began = time.monotonic()
        for number, output in enumerate(self._reply.outputs):
            if number and time.monotonic() - began > _STARTING_SECONDS:
                await asyncio.sleep(0)
                began = time.monotonic()
            self._engine.start(output, request, self._on_update)

    def _record(self, request: RequestRecord) -> None:
        outcome: Outcome = "aborted" if self._unfinished else "finished"
        if self._error is not None:
            outcome = "failed"
        self._metrics.record_request(outcome, time.monotonic() - request.arrived)
        usage = total_usage(self._reply.outputs)
        request.generation = Generation(self._reply.id, outcome, usage.prompt_tokens, usage.completion_tokens)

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

    async def _answer_whole(self, send: Send) -> None:
        await self._wake.wait()
        if self._error is not None:
            response = self._reply.errors.response(503 if self._engine.refusal else 500, self._error)
        elif sum(map(self._values_in_whole, self._reply.outputs)) > _MAX_VALUES_ON_THE_LOOP:
            response = Response(await _on_a_thread(self._reply.whole), media_type="application/json")
        else:
            response = Response(self._reply.whole(), media_type="application/json")
        await send(
            {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        )
        await send_body(send, bytes(response.body), is_last=True)

    async def _stream(self, stream: EventStream, request: RequestRecord) -> None:
        await stream.open()
        try:
            last = await self._stream_until_done(stream)
        except Exception as error:  # the status has gone out, so the stream itself must say that it failed
            log_fault(request.id, error)
            self._error = f"Writing the reply failed: {error}"
            last = self._reply.error_events(self._error)
        await stream.write(last, is_last=True)

    async def _stream_until_done(self, stream: EventStream) -> bytes:
        """Returns the last events without sending them."""
        events = self._reply.opening_events()
        while not self._done:
            if events:
                await stream.write(events)
            await self._wake.wait()
            self._wake.clear()
            # If the client was slow to read, all tokens that arrived meanwhile leave as one chunk.
            events = await self._new_events()
        newest = await self._new_events()
        end = self._reply.closing_events() if self._error is None else self._reply.error_events(self._error)
        return b"".join((events, newest, end))

    async def _new_events(self) -> bytes:
        taken = [(output, output.take()) for output in self._updated.values()]
        self._updated.clear()
        if self._is_detailed and self._values_in(taken) > _MAX_VALUES_ON_THE_LOOP:
            return await _on_a_thread(lambda: self._events(taken))
        return self._events(taken)

    def _events(self, taken: _Taken) -> bytes:
        return b"".join(itertools.starmap(self._reply.events, taken))

    def _values_in_whole(self, output: OutputCollector) -> int:
        job = output.job
        repeated = len(job.prompt) * job.n if self._reply.repeats_prompt else 0
        return (output.completion_tokens + repeated) * (1 + (job.logprobs or 0)) + len(output.pooled) // 4

    def _values_in(self, taken: _Taken) -> int:
        values = 0
        for output, deltas in taken:
            job = output.job
            values += sum(len(delta.logprobs or ()) for delta in deltas) * (1 + (job.logprobs or 0))
            if self._reply.repeats_prompt and deltas and job.id not in self._begun:
                self._begun.add(job.id)
                values += len(job.prompt) * job.n
        return values


async def _on_a_thread(write: Callable[[], _Result]) -> _Result:
    return await asyncio.get_running_loop().run_in_executor(_WRITING_THREADS, write)
