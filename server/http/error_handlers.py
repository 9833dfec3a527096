"""Turns the exceptions that routes raise into error replies."""

from __future__ import annotations

from typing import Any, Sequence

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ...runtime.errors import RequestError
from ..errors import ErrorFormat, errors_at
from .request_object import MAX_PROBLEMS

_STATUS_OF_CODE = {"model_not_found": 404}


class NotFoundError(RequestError):
    """A 404 that has no code."""


def install_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(request: Request, error: RequestError) -> Response:
        status = 404 if isinstance(error, NotFoundError) else _STATUS_OF_CODE.get(error.code or "", 400)
        return _errors(request).response(status, str(error), error.param, error.code)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        return _errors(request).response(400, *_describe(error.errors()))

    @app.exception_handler(ClientDisconnect)
    async def abandoned(_: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=499)  # only the log sees it, and this is nginx's code

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.scope['path']}: {error.detail}."
        return _errors(request).response(error.status_code, message, headers=error.headers)

    @app.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> Response:
        return _errors(request).response(
            500, f"The server failed with {type(error).__name__}. Its log has the details."
        )


def _errors(request: Request) -> ErrorFormat:
    return errors_at(request.scope["path"])


def _describe(problems: Sequence[Any]) -> tuple[str, str | None]:
    """The message and the param for pydantic's validation errors."""
    sentences = []
    for problem in problems[:MAX_PROBLEMS]:
        place = _place(problem["loc"][1:]) or "The body"
        if problem["type"] == "missing":
            sentences.append(f"{place} is required.")
        else:
            sentences.append(f"{place}: {problem['msg'].replace('Value error, ', '')}.")
    return " ".join(sentences), _place(problems[0]["loc"][1:]) or None


def _place(location: Sequence[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
