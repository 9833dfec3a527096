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

from ...server.errors import error_body, error_response
from ...server.http.body_limits import Refusal, check_size
from ...server.http.event_stream import KEEP_ALIVE_SECONDS, SERVER_SENT_EVENTS
from .affinity import prefix_digests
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

        body = bytearray()
        try:
            async for piece in request.stream():
                body += piece
                check_size(len(body))
        except Refusal as refusal:
            return error_response(refusal.status, str(refusal), code=refusal.code)
        except ClientDisconnect:
            return error_response(400, "The body was cut off.")
        query = request.scope["query_string"].decode("latin-1")
        headers = [(name, value) for name, value in request.headers.items() if name not in HOP_HEADERS]
        call = Call(request.method, f"{path}?{query}" if query else path, headers, bytes(body))
        if _asks_for_stream(call.body):
            return await self._forward_stream(call)
        try:
            patience = _PROBE_SECONDS if path.startswith("/health") else None
            return await asyncio.wait_for(self._forward(call), patience)
        except asyncio.TimeoutError:
            return error_response(503, "No replica is ready.")

    async def _forward_stream(self, call: Call) -> Response:
        """A request may wait in Ray's queue for longer than a proxy would wait for its first byte."""
        forwarding = asyncio.ensure_future(self._forward(call))
        try:
            await asyncio.wait([forwarding], timeout=KEEP_ALIVE_SECONDS)
        except asyncio.CancelledError:
            forwarding.cancel()
            raise
        if forwarding.done():
            return forwarding.result()
        headers = {name.decode(): value.decode() for name, value in SERVER_SENT_EVENTS.headers}
        return StreamingResponse(_late_events(forwarding), headers=headers)

    async def _forward(self, call: Call) -> Response:
        """Until its first byte has gone out, a request can move to another replica."""
        digests = prefix_digests(call.body)
        failed: list[str] = []
        response = error_response(503, "No replica could take the request. Try again.", headers=_RETRY_SOON)
        for attempt in range(_ATTEMPTS):
            reply = self._relay.remote(call, digests=digests, failed=tuple(failed))
            try:
                head: Head = await reply.__anext__()
            except BackPressureError:
                return error_response(429, "Every replica's queue is full. Try again.", headers=_RETRY_SOON)
            except (RayError, RayServeException):
                await asyncio.sleep(_FIRST_RETRY_SECONDS * 2**attempt)
                continue
            except asyncio.CancelledError:
                reply.cancel()
                raise

            response = _response(head, reply)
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
            return error_response(503, "The replicas did not report their metrics.")
        answered: dict[str, str] = dict(page for page in pages if isinstance(page, tuple))
        return Response(join_metrics(answered), media_type=CONTENT_TYPE_LATEST)


def _asks_for_stream(body: bytes) -> bool:
    try:
        return msgspec.json.decode(body, type=_Streaming, strict=False).stream
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return False  # the server will say what is wrong


async def _late_events(forwarding: asyncio.Future[Response]) -> AsyncIterator[Any]:
    """The status has gone out, so a refusal becomes an error event."""
    try:
        while not forwarding.done():
            yield SERVER_SENT_EVENTS.keep_alive
            await asyncio.wait([forwarding], timeout=KEEP_ALIVE_SECONDS)
        response = forwarding.result()
        if isinstance(response, StreamingResponse):
            async for events in response.body_iterator:
                yield events
        else:
            yield _last_events(bytes(response.body))
    finally:
        forwarding.cancel()


def _last_events(error: bytes) -> bytes:
    return b"data: " + error + b"\n\ndata: [DONE]\n\n"


def _response(head: Head, reply: Any) -> Response:
    response = (
        StreamingResponse(_events(reply), head.status)
        if head.body is None
        else Response(head.body, head.status)
    )
    for name, value in [*head.headers, ("x-enginebox-replica", head.replica)]:
        response.headers.append(name, value)
    return response


async def _events(reply: Any) -> AsyncIterator[bytes]:
    try:
        async for events in reply:
            yield events
    except (RayError, RayServeException):
        error = error_body(503, "The replica stopped in the middle of this reply. Try again.")
        yield _last_events(msgspec.json.encode(error))
    finally:
        reply.cancel()  # if the client has hung up, this frees the request's KV blocks
