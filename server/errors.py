"""Every failure leaves in OpenAI's error shape."""

from __future__ import annotations

from typing import Any, Mapping, Optional, Sequence

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from ..runtime.errors import RequestError

_STATUS_OF_CODE = {"model_not_found": 404}
_WAYS_OUT = {
    "functions": "Use tools",
    "function_call": "Use tool_choice",
    "prompt_logprobs": "Use echo with logprobs",
    **{f"guided_{kind}": f"Use structured_outputs.{kind}" for kind in ("json", "regex", "choice", "grammar")},
}
_MAX_MESSAGE_CHARS = 2000


class Error(BaseModel):
    message: str
    type: str
    param: Optional[str]
    code: Optional[str]


class ErrorResponse(BaseModel):
    error: Error


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorResponse, "description": "The request is refused. The message says why."},
    "5XX": {"model": ErrorResponse, "description": "The server failed, or is shutting down."},
}


def error_body(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": _printable(message),
            "type": kind,
            "param": param and _printable(param),
            "code": code,
        }
    }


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


def install_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> Response:
        return error_response(_STATUS_OF_CODE.get(error.code or "", 400), str(error), error.param, error.code)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        if isinstance(error.body, bytes) and "json" not in request.headers.get("content-type", ""):
            return error_response(
                400, "Send the body as JSON, with the header Content-Type: application/json."
            )
        return error_response(400, *_describe(error.errors()))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.scope['path']}: {error.detail}."
        return error_response(error.status_code, message, headers=error.headers)

    @app.exception_handler(Exception)
    async def unexpected(_: Request, error: Exception) -> Response:
        return error_response(500, f"The server failed with {type(error).__name__}. Its log has the details.")


def _printable(text: str) -> str:
    """Messages quote the request, which may be huge or hold halves of surrogate pairs."""
    return text[:_MAX_MESSAGE_CHARS].encode(errors="backslashreplace").decode()


def _describe(problems: Sequence[Any]) -> tuple[str, str | None]:
    if problems[0]["type"] == "json_invalid":
        return (
            f"The body is not valid JSON: {problems[0]['ctx']['error']} at character {problems[0]['loc'][1]}.",
            None,
        )
    sentences = []
    for problem in problems[:3]:
        place = _place(problem["loc"][1:]) or "The body"
        if problem["type"] == "extra_forbidden":
            way_out = _WAYS_OUT.get(place, "Leave it out")
            sentences.append(f"{place} is not supported. {way_out}.")
        elif problem["type"] == "missing":
            sentences.append(f"{place} is required.")
        else:
            sentences.append(f"{place}: {problem['msg'].replace('Value error, ', '')}.")
    return " ".join(sentences), _place(problems[0]["loc"][1:]) or None


def _place(location: Sequence[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
