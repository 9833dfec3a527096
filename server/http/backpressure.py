"""Refuses requests before they cost anything, when the server is full or is shutting down."""

from __future__ import annotations

import contextlib

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..engine.client import EngineClient
from ..engine.group import EngineGroup
from ..errors import ErrorFormat, errors_at
from ..monitoring.request_log import PROBE_PATHS, header
from .body_limits import BodyMeter, Refusal, check_size
from .large_bodies import BodyCharge, LargeBodies
from .preparation import Preparation, current_preparation

# An image of a few kilobytes can resize to tens of megabytes, so the budget for bodies does not bound these.
_IMAGE_BUDGET_BYTES = 1 << 30
_RETRY_AFTER = {"Retry-After": "1"}


def refusal_for_model(image_bytes: int, engine: EngineClient, errors: ErrorFormat) -> Response | None:
    """A 429 for what shows only once a request is read. The images of a request alone always fit."""
    held = engine.open_image_bytes if image_bytes else 0
    if held and held + image_bytes > _IMAGE_BUDGET_BYTES:
        message = "The server holds too many images. Try again shortly."
    elif engine.label and engine.room <= 0:  # the request came in on another model's room
        message = f"The queue of {engine.label} is full. Try again shortly."
    else:
        return None
    return errors.response(429, message, code="queue_full", headers=_RETRY_AFTER)


class Backpressure:
    """ASGI middleware that reads each POST's body, and bounds the queue and the memory that bodies take."""

    def __init__(self, app: ASGIApp, engines: EngineGroup) -> None:
        self.draining = False
        self.open_requests = 0
        self._app = app
        self._engines = engines
        self._preparing = 0
        self._large_bodies = LargeBodies()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST" or scope["path"] in PROBE_PATHS:
            await self._app(scope, receive, send)
            return
        self.open_requests += 1
        try:
            with contextlib.suppress(ClientDisconnect), contextlib.ExitStack() as held:
                await self._serve(scope, receive, send, held)
        except Refusal as refusal:
            await self.refuse(Request(scope), refusal)(scope, receive, send)
        finally:
            self.open_requests -= 1

    def refuse(self, request: Request, refusal: Refusal) -> Response:
        headers = {**_RETRY_AFTER} if refusal.status in (429, 503) else {}
        if self.draining:
            headers["Connection"] = "close"  # so that the retry reaches another replica
        errors = errors_at(request.scope["path"])
        return errors.response(refusal.status, str(refusal), code=refusal.code, headers=headers)

    async def _serve(self, scope: Scope, receive: Receive, send: Send, held: contextlib.ExitStack) -> None:
        if self.draining:
            raise Refusal(503, "The server is shutting down. Try again.", "shutting_down")
        check_size(int(header(scope, b"content-length") or 0))
        self._check_room()
        charge = BodyCharge(self._large_bodies)
        held.callback(charge.refund)
        body = await _read_body(receive, charge)
        if body is None:
            return
        # A request takes a place in the queue only once its body is here, or slow senders could fill the queue.
        self._check_room()
        self._preparing += 1
        preparation = Preparation(receive, self._end_preparing, charge)
        held.callback(preparation.end)
        held.callback(current_preparation.reset, current_preparation.set(preparation))
        await preparation.make_room_for(len(body))
        await self._app(scope, _replaying(body, receive), send)

    def _check_room(self) -> None:
        if self._preparing >= self._engines.room:
            raise Refusal(429, "The server's queue is full. Try again shortly.", "queue_full")

    def _end_preparing(self) -> None:
        self._preparing -= 1


async def _read_body(receive: Receive, charge: BodyCharge) -> bytes | None:
    """None if the client has left."""
    meter = BodyMeter()
    pieces = []
    while (message := await receive())["type"] == "http.request":
        meter.feed(message["body"])
        pieces.append(message["body"])
        charge.raise_to(meter.size)
        if not message["more_body"]:
            return b"".join(pieces)
    return None


def _replaying(body: bytes, receive: Receive) -> Receive:
    """A `receive` that first gives the body, which has already been read."""
    unread = [{"type": "http.request", "body": body, "more_body": False}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
