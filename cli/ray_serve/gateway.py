"""The deployment that takes HTTP requests. Ray's proxy cannot see a prompt, so routing by prefix starts here."""

from __future__ import annotations

import asyncio
from typing import Any, AsyncIterator

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from ...server.errors import OPENAI_ERRORS, ErrorFormat, errors_at
from ...server.http.body_limits import Refusal, check_size
from ...server.http.event_stream import KEEP_ALIVE_SECONDS
from ...server.monitoring.request_log import PROBE_PATHS
from .affinity import prefix_digests
from .follow_ups import home_of_call
from .messages import HOP_HEADERS, Call, Head
from .metrics import join_metrics

_ATTEMPTS = 4
_FIRST_RETRY_SECONDS = 0.05
_STATUSES_TO_RETRY = (429, 503)
# Ray holds a request until there is a replica for it. A probe or a scrape must not wait like that.
_PROBE_SECONDS = 10
_RETRY_SOON = {"Retry-After": "1"}


class _Streaming(msgspec.Struct):
    stream: bool = False


class Gateway:
    def __init__(self, replicas: Any) -> None:
        self._replicas = replicas
        self._relay = replicas.options(method_name="relay", stream=True)

    async def __call__(self, request: Request) -> Response:
        path = request.scope["raw_path"].decode("latin-1")[len(request.scope["root_path"]) :] or "/"
        if request.method == "GET" and path == "/metrics":
            return await self._metrics()

        errors = errors_at(path)
        body = bytearray()
        try:
            async for piece in request.stream():
                body += piece
                check_size(len(body))
        except Refusal as refusal:
            return errors.response(refusal.status, str(refusal), code=refusal.code)
        except ClientDisconnect:
            return errors.response(400, "The body was cut off.")
        query = request.scope["query_string"].decode("latin-1")
        headers = [(name, value) for name, value in request.headers.items() if name not in HOP_HEADERS]
        call = Call(request.method, f"{path}?{query}" if query else path, headers, bytes(body))
        if _asks_for_stream(call.body):
            return await self._forward_stream(call, errors)
        try:
            patience = _PROBE_SECONDS if path in PROBE_PATHS else None
            return await asyncio.wait_for(self._forward(call, errors), patience)
        except asyncio.TimeoutError:
            return errors.response(503, "No replica is ready.")

    async def _forward_stream(self, call: Call, errors: ErrorFormat) -> Response:
        """A request may wait in Ray's queue for longer than a proxy would wait for its first byte."""
        forwarding = asyncio.ensure_future(self._forward(call, errors))
        try:
            await asyncio.wait([forwarding], timeout=KEEP_ALIVE_SECONDS)
        except asyncio.CancelledError:
            forwarding.cancel()
            raise
        if forwarding.done():
            return forwarding.result()
        headers = {name.decode(): value.decode() for name, value in errors.stream_format.headers}
        return StreamingResponse(_late_events(forwarding, errors), headers=headers)

    async def _forward(self, call: Call, errors: ErrorFormat) -> Response:
        """Until its first byte has gone out, a request can move to another replica."""
        digests = prefix_digests(call.body)
        home = home_of_call(call)
        failed: list[str] = []
        response = errors.response(503, "No replica could take the request. Try again.", headers=_RETRY_SOON)
        for attempt in range(_ATTEMPTS):
            reply = self._relay.remote(call, digests=digests, failed=tuple(failed), home=home)
            try:
                head: Head = await reply.__anext__()
            except BackPressureError:
                return errors.response(429, "Every replica's queue is full. Try again.", headers=_RETRY_SOON)
            except (RayError, RayServeException):
                await asyncio.sleep(_FIRST_RETRY_SECONDS * 2**attempt)
                continue
            except asyncio.CancelledError:
                reply.cancel()
                raise

            response = _response(head, reply, errors)
            if head.status not in _STATUSES_TO_RETRY or head.replica in failed:
                break
            failed.append(head.replica)
        return response

    async def _metrics(self) -> Response:
        try:
            pages = await self._replicas.broadcast("metrics").results_async(
                timeout_s=_PROBE_SECONDS, return_exceptions=True
            )
        except (TimeoutError, RayServeException):
            return OPENAI_ERRORS.response(503, "The replicas did not report their metrics.")
        answered: dict[str, str] = dict(page for page in pages if isinstance(page, tuple))
        return Response(join_metrics(answered), media_type=CONTENT_TYPE_LATEST)


def _asks_for_stream(body: bytes) -> bool:
    try:
        return msgspec.json.decode(body, type=_Streaming, strict=False).stream
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return False  # the server will say what is wrong


async def _late_events(forwarding: asyncio.Future[Response], errors: ErrorFormat) -> AsyncIterator[Any]:
    """The status has gone out, so a refusal becomes an error event."""
    try:
        while not forwarding.done():
            yield errors.stream_format.keep_alive
            await asyncio.wait([forwarding], timeout=KEEP_ALIVE_SECONDS)
        response = forwarding.result()
        if isinstance(response, StreamingResponse):
            async for events in response.body_iterator:
                yield events
        else:
            yield errors.last_events(bytes(response.body))
    finally:
        forwarding.cancel()


def _response(head: Head, reply: Any, errors: ErrorFormat) -> Response:
    response = (
        StreamingResponse(_events(reply, errors), head.status)
        if head.body is None
        else Response(head.body, head.status)
    )
    for name, value in [*head.headers, ("x-enginebox-replica", head.replica)]:
        response.headers.append(name, value)
    return response


async def _events(reply: Any, errors: ErrorFormat) -> AsyncIterator[bytes]:
    sent = 0
    try:
        async for events in reply:
            sent += events.count(b"\ndata: ")  # only named events are numbered
            yield events
    except (RayError, RayServeException):
        error = errors.body(503, "The replica stopped in the middle of this reply. Try again.")
        yield errors.last_events(error, sent)
    finally:
        reply.cancel()  # if the client has hung up, this frees the request's KV blocks
