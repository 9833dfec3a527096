"""Turns the exceptions that routes raise into error replies."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ...runtime.errors import RequestError
from ..errors import ErrorFormat, errors_at

_STATUS_OF_CODE = {"model_not_found": 404}


class NotFoundError(RequestError):
    """A 404 that has no code."""


def install_error_handlers(app: FastAPI, replacements: Mapping[str, str]) -> None:
    """`replacements` maps fields that are not supported to what a client can send instead."""

    @app.exception_handler(RequestError)
    async def refused(request: Request, error: RequestError) -> Response:
        status = 404 if isinstance(error, NotFoundError) else _STATUS_OF_CODE.get(error.code or "", 400)
        return _errors(request).response(status, str(error), error.param, error.code)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        if isinstance(error.body, bytes) and "json" not in request.headers.get("content-type", ""):
            return _errors(request).response(
                400, "Send the body as JSON, with the header Content-Type: application/json."
            )
        return _errors(request).response(400, *_describe(error.errors(), replacements))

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


def _describe(problems: Sequence[Any], replacements: Mapping[str, str]) -> tuple[str, str | None]:
    """The message and the param for pydantic's validation errors."""
    if problems[0]["type"] == "json_invalid":
        return (
            f"The body is not valid JSON: {problems[0]['ctx']['error']} at character {problems[0]['loc'][1]}.",
            None,
        )
    sentences = []
    for problem in problems[:3]:
        place = _place(problem["loc"][1:]) or "The body"
        if problem["type"] == "extra_forbidden":
            way_out = f"Use {replacements[place]}" if place in replacements else "Leave it out"
            sentences.append(f"{place} is not supported. {way_out}.")
        elif problem["type"] == "missing":
            sentences.append(f"{place} is required.")
        else:
            sentences.append(f"{place}: {problem['msg'].replace('Value error, ', '')}.")
    return " ".join(sentences), _place(problems[0]["loc"][1:]) or None


def _place(location: Sequence[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
