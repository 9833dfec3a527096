"""Errors in the shape that each protocol's clients expect. The path decides which, so middleware can use it too."""

from __future__ import annotations

from typing import Any, Dict, Literal, Mapping, NamedTuple, Optional

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .stream_formats import JSON_LINES, SERVER_SENT_EVENTS

_CAUSE_KEY = "enginebox.cause"
_MAX_MESSAGE_CHARS = 2000
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class Error(msgspec.Struct):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: Optional[str]
    code: Optional[str]


class ErrorResponse(msgspec.Struct):
    error: Error


class ErrorEvent(msgspec.Struct, tag_field="type", tag="error"):
    """In a stream of /v1/responses. OpenAI documents the flat fields, but its client raises only on `error`."""

    sequence_number: int
    message: str
    param: Optional[str]
    code: Optional[str]
    error: Error


class AnthropicError(msgspec.Struct, omit_defaults=True):
    type: str
    message: str
    details: Optional[Dict[str, str]] = None


class AnthropicErrorResponse(msgspec.Struct, tag_field="type", tag="error"):
    error: AnthropicError


class Cause(NamedTuple):
    """Why a request got an error, for the log and the metrics. Not every protocol's body has room for it."""

    param: Optional[str] = None
    code: Optional[str] = None


def cause_of(scope: Scope) -> Cause:
    """Empty unless an error is being sent, or has been."""
    return scope.get(_CAUSE_KEY, Cause())


class _ErrorReply(Response):
    def __init__(self, body: bytes, status: int, headers: Mapping[str, str] | None, cause: Cause) -> None:
        super().__init__(body, status, headers, media_type="application/json")
        self._cause = cause

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[_CAUSE_KEY] = self._cause
        await super().__call__(scope, receive, send)


class ErrorFormat:
    """OpenAI's, which every route uses unless its protocol has another."""

    body_type: type = ErrorResponse
    request_id_headers: tuple[bytes, ...] = (b"x-request-id",)
    stream_format = SERVER_SENT_EVENTS

    def body(self, status: int, message: str, param: str | None = None, code: str | None = None) -> bytes:
        error = Error(
            message=_printable(message),
            type="server_error" if status >= 500 else "invalid_request_error",
            param=param and _printable(param),
            code=code,
        )
        return msgspec.json.encode(ErrorResponse(error))

    def response(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Response:
        cause = Cause(param and _printable(param), code)
        return _ErrorReply(self.body(status, message, param, code), status, headers, cause)

    def last_events(self, body: bytes, events_sent: int = 0) -> bytes:
        """Ends a stream, whose status has gone out already, with the error that `body` holds."""
        return b"data: " + body + b"\n\ndata: [DONE]\n\n"


class _GenerateFormat(ErrorFormat):
    stream_format = JSON_LINES

    def last_events(self, body: bytes, events_sent: int = 0) -> bytes:
        return body + JSON_LINES.event_end


class _ResponsesFormat(ErrorFormat):
    def last_events(self, body: bytes, events_sent: int = 0) -> bytes:
        error = msgspec.json.decode(body, type=ErrorResponse).error
        event = ErrorEvent(events_sent, error.message, error.param, error.code or error.type, error)
        return _error_event(msgspec.json.encode(event))


class _AnthropicFormat(ErrorFormat):
    body_type = AnthropicErrorResponse
    request_id_headers = (*ErrorFormat.request_id_headers, b"request-id")

    def body(self, status: int, message: str, param: str | None = None, code: str | None = None) -> bytes:
        if code == "context_length_exceeded":
            # Agents look for these words, and then shorten their history.
            message = f"prompt is too long: {message}"
        error = AnthropicError(_ANTHROPIC_TYPES.get(status, "invalid_request_error"), _printable(message))
        if param == "thread":
            # Anthropic's tool runner starts a thread by default. On this code, it sends whole conversations instead.
            error.details = {"error_code": "thread_unsupported_request"}
        return msgspec.json.encode(AnthropicErrorResponse(error))

    def last_events(self, body: bytes, events_sent: int = 0) -> bytes:
        return _error_event(body)


OPENAI_ERRORS = ErrorFormat()
GENERATE_ERRORS = _GenerateFormat()
RESPONSES_ERRORS = _ResponsesFormat()
ANTHROPIC_ERRORS = _AnthropicFormat()
_FORMATS = {
    "/generate/": GENERATE_ERRORS,
    "/v1/responses/": RESPONSES_ERRORS,
    "/v1/messages/": ANTHROPIC_ERRORS,
}


def errors_at(path: str) -> ErrorFormat:
    for prefix, errors in _FORMATS.items():
        if f"{path}/".startswith(prefix):
            return errors
    return OPENAI_ERRORS


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")


def _error_event(data: bytes) -> bytes:
    return b"event: error\ndata: " + data + b"\n\n"


def _printable(text: str) -> str:
    """Messages quote the request, which may be huge or hold halves of surrogate pairs."""
    return text[:_MAX_MESSAGE_CHARS].encode(errors="backslashreplace").decode()
