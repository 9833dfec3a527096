"""Gives each request an id, and logs one line for it."""

from __future__ import annotations

import logging
import os
import re
import time
from dataclasses import dataclass
from typing import Awaitable
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...runtime.util.logs import describe_fault
from ..errors import errors_at

logger = logging.getLogger(__name__)

PROBE_PATHS = frozenset({"/health", "/health/ready", "/metrics"})
_SAFE_ID = re.compile(rb"[\w.:-]{1,128}")
_MAX_PATH_CHARS = 100


@dataclass
class RequestRecord:
    id: str
    arrived: float
    status: int | None = None
    outcome: str = ""


def record_of(scope: Scope) -> RequestRecord:
    return scope["enginebox.record"]


def header(scope: Scope, name: bytes) -> bytes:
    """Empty if the request has none."""
    return next((value for key, value in scope["headers"] if key == name), b"")


def log_fault(request_id: str, error: BaseException) -> None:
    logger.error("%s failed with %s", request_id, describe_fault(error))


class RequestLog:
    def __init__(self, app: ASGIApp, log_requests: bool) -> None:
        self._app = app
        self._log_requests = log_requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = header(scope, b"x-request-id")
        request_id = given.decode() if _SAFE_ID.fullmatch(given) else f"req-{os.urandom(12).hex()}"
        record = scope["enginebox.record"] = RequestRecord(request_id, time.monotonic())
        errors = errors_at(scope["path"])

        # Not `async`: every streamed token passes through here, and another coroutine would cost time.
        def send_with_id(message: Message) -> Awaitable[None]:
            if record.status is None:
                record.status = message["status"]
                id_headers = [(name, request_id.encode()) for name in errors.request_id_headers]
                message = {**message, "headers": [*message["headers"], *id_headers]}
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:  # not left to uvicorn, which would log the message and drop the connection
            log_fault(request_id, error)
            if record.status is None:
                response = errors.response(500, f"The server failed with {type(error).__name__}.")
                await response(scope, receive, send_with_id)
        if self._log_requests and scope["path"] not in PROBE_PATHS:
            _log(scope, record)


def _log(scope: Scope, record: RequestRecord) -> None:
    path = quote(scope["path"][:_MAX_PATH_CHARS])
    seconds = time.monotonic() - record.arrived
    outcome = record.outcome and f" {record.outcome}"
    logger.info(
        "%s %s %s %s %.3fs%s", record.id, scope["method"], path, record.status or "-", seconds, outcome
    )
