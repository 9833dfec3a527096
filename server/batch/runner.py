"""Sends a batch's requests through the same application that serves HTTP, so both give the same answers."""

from __future__ import annotations

import asyncio
import functools
import logging
import signal
from dataclasses import replace
from typing import Sequence

import msgspec
import uvloop
from starlette.types import ASGIApp, Message

from ...runtime.errors import EngineboxError
from ...runtime.util.progress import progress_bar
from ...runtime.util.signals import on_termination
from ..app import create_app
from ..engine.group import EngineGroup
from ..models import ServedModels
from ..monitoring.ignored import IGNORED_HEADER
from ..starting import StartingModel
from ..threads import limit_threads
from .requests import BatchRequest
from .results import LineError, Response, Result, Results

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1


def run_batch(starting: Sequence[StartingModel], results: Results) -> None:
    models = ServedModels(starting)
    # No line can know the id of another's response, so none is stored.
    options = replace(starting[0].options, disable_log_requests=True, response_store_mb=0)
    app, _ = create_app(models, options)
    # Twice what can run, so that a finished request's place is taken at once.
    concurrency = 2 * sum(model.frontend.capacity.max_num_seqs for model in models if not model.parent)
    if stopped_by := uvloop.run(_answer_all(app, models.engines, results, concurrency)):
        logger.info("Stopped with %d requests left. Run the command again to go on", len(results.missing))
        raise SystemExit(128 + stopped_by)


async def _answer_all(app: ASGIApp, engines: EngineGroup, results: Results, concurrency: int) -> int:
    """Returns the signal that stopped it, or 0."""
    limit_threads()
    await engines.connect()
    signals: list[int] = []
    # Noted and not raised, so that no result is half written.
    on_termination(lambda number, _: signals.append(number))
    signal.signal(signal.SIGINT, signal.getsignal(signal.SIGTERM))
    missing = results.missing
    unsent = iter(missing)

    async def work() -> None:
        for request in unsent:
            result = await _answer(app, request)
            if engines.failure:
                return
            results.add(result)
            progress.update()

    with progress_bar("Answering", len(missing), "request") as progress:
        workers = asyncio.gather(*(work() for _ in missing[:concurrency]))
        try:
            while not (workers.done() or signals):
                await asyncio.wait([workers], timeout=_TICK_SECONDS)
                engines.check_for_hang()
            if signals:
                workers.cancel()
                await asyncio.gather(workers, return_exceptions=True)
                return signals[0]
            workers.result()
        finally:
            engines.close()
    if engines.failure:
        raise EngineboxError(
            f"{engines.failure} The results so far are kept. Run the command again to go on."
        )
    return 0


async def _answer(app: ASGIApp, request: BatchRequest) -> Result:
    if request.problem:
        error = LineError("invalid_request", f"Line {request.line}: {request.problem}.")
        return Result(request.id, request.custom_id, None, error)
    while (response := await _post(app, request)).status_code == 429:
        await asyncio.sleep(_TICK_SECONDS)
    return Result(request.id, request.custom_id, response, None)


async def _post(app: ASGIApp, request: BatchRequest) -> Response:
    path, _, query = request.url.partition("?")
    headers = [(b"content-type", b"application/json"), (b"x-request-id", request.id.encode())]
    scope = {
        "type": "http",
        "method": "POST",
        "path": path.rstrip("/") or "/",  # the router would redirect
        "query_string": query.encode(),
        "headers": headers,
    }
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": request.body, "more_body": False})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    await app(scope, incoming.get, send)
    if ignored := dict(sent[0]["headers"]).get(IGNORED_HEADER):
        _warn_once(ignored.decode())
    body = b"".join(message["body"] for message in sent[1:])
    return Response(sent[0]["status"], request.id, msgspec.Raw(body or b"null"))


@functools.lru_cache
def _warn_once(ignored: str) -> None:
    """A result has no headers, so the log names what the header would."""
    logger.warning("Ignored in a request: %s", ignored)
