"""The body of an error reply. It has OpenAI's shape, which every route uses."""

from __future__ import annotations

from typing import Any, Literal, Mapping, Optional

import msgspec
from starlette.responses import Response

_MAX_MESSAGE_CHARS = 2000


class Error(msgspec.Struct):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: Optional[str]
    code: Optional[str]


class ErrorResponse(msgspec.Struct):
    error: Error


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> ErrorResponse:
    error = Error(
        message=_printable(message),
        type="server_error" if status >= 500 else "invalid_request_error",
        param=param and _printable(param),
        code=code,
    )
    return ErrorResponse(error)


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")


def error_response(
    status: int,
    message: str,
    param: str | None = None,
    code: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Response:
    return json_response(error_body(status, message, param, code), status, headers)


def _printable(text: str) -> str:
    """Messages quote the request, which may be huge or hold halves of surrogate pairs."""
    return text[:_MAX_MESSAGE_CHARS].encode(errors="backslashreplace").decode()
