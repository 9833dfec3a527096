"""Gives each request an id, logs one line for it, and counts it if it is refused."""

from __future__ import annotations

import json
import logging
import os
import re
import time
from dataclasses import dataclass, field
from typing import Any, Awaitable, NamedTuple, get_args
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...runtime.util.logs import describe_fault, fields
from ..errors import cause_of, errors_at
from .ignored import ignored_header
from .metrics import ServerMetrics
from .reports import Outcome, RefusalReason

logger = logging.getLogger(__name__)

PROBE_PATHS = frozenset({"/health", "/health/ready", "/ping", "/metrics"})
_SAFE_ID = re.compile(rb"[\w.:-]{1,128}")
_MAX_QUOTED_CHARS = 100
_REASON_OF_CODE: dict[str | None, RefusalReason] = {reason: reason for reason in get_args(RefusalReason)}


class Generation(NamedTuple):
    reply_id: str
    outcome: Outcome
    prompt_tokens: int
    generated_tokens: int


@dataclass
class RequestRecord:
    id: str
    arrived: float
    status: int | None = None
    generation: Generation | None = None
    ignored: dict[str, str] = field(default_factory=dict)
    """The path of each part of the request that had no effect, with the label to count it under."""


def record_of(scope: Scope) -> RequestRecord:
    return scope["enginebox.record"]


def header(scope: Scope, name: bytes) -> bytes:
    """Empty if the request has none."""
    return next((value for key, value in scope["headers"] if key == name), b"")


def log_fault(request_id: str, error: BaseException) -> None:
    logger.error("%s failed with %s", request_id, describe_fault(error), extra=fields(request_id=request_id))


class RequestLog:
    def __init__(self, app: ASGIApp, metrics: ServerMetrics, log_requests: bool) -> None:
        self._app = app
        self._metrics = metrics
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
                if reason := _refusal_reason(scope, message["status"]):
                    self._metrics.record_refusal(reason)
                added = [(name, request_id.encode()) for name in errors.request_id_headers]
                if record.ignored:
                    added.append(ignored_header(record.ignored))
                    self._metrics.record_ignored(record.ignored.values())
                message = {**message, "headers": [*message["headers"], *added]}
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


def _refusal_reason(scope: Scope, status: int) -> RefusalReason | None:
    if scope["path"] in PROBE_PATHS:
        return None
    return _REASON_OF_CODE.get(cause_of(scope).code, "invalid_request" if status == 400 else None)


def _log(scope: Scope, record: RequestRecord) -> None:
    method, path = scope["method"], quote(scope["path"][:_MAX_QUOTED_CHARS])
    seconds = time.monotonic() - record.arrived
    line = f"{record.id} {method} {path} {record.status or '-'} {seconds:.3f}s"
    details: dict[str, Any] = {}
    if generation := record.generation:
        details = generation._asdict()
        line += f" {generation.reply_id} {generation.outcome}: "
        line += f"{generation.prompt_tokens} prompt tokens, {generation.generated_tokens} generated"
    for name, value in cause_of(scope)._asdict().items():
        if value:  # a param can be a name that the client made up, so it is cut short and quoted
            details[name] = value[:_MAX_QUOTED_CHARS]
            line += f" {name}={json.dumps(details[name])}"
    request = {"request_id": record.id, "method": method, "path": path, "status": record.status}
    logger.info("%s", line, extra=fields(**request, seconds=round(seconds, 3), **details))
