"""Parses and validates a route's body.

FastAPI would do it on the event loop, where every stream waits for a large body. Its search for other parameters, which
no such route has, also takes a tenth of the server's time for a short request.
"""

from __future__ import annotations

import json
from typing import Any, Callable, Coroutine

import pydantic
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool

from ...runtime.errors import RequestError
from ..monitoring.request_log import record_of
from .request_object import RequestObject, remove_unknown_fields

_ON_A_THREAD_FROM_BYTES = 1 << 14
# The parser gives up the GIL only while it calls Python code.
_YIELDING = {"parse_int": lambda text: int(text), "parse_float": lambda text: float(text)}
# No type at all, and the one that curl sends unless it is told otherwise.
_UNCHOSEN_TYPES = ("", "application/x-www-form-urlencoded")


class JsonRoute(APIRoute):
    """An endpoint that takes a body must be async, and take nothing else."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if self.body_field is None:
            return super().get_route_handler()
        schema: Any = self.body_field.field_info.annotation

        def read(request: Request, body: bytes, **parsers: Any) -> RequestObject:
            fields = _validated(body, schema, **parsers)
            record_of(request.scope).ignored = remove_unknown_fields(fields, request.app.strict_fields)
            return fields

        async def handle(request: Request) -> Response:
            _check_content_type(request)
            body = await request.body()
            if len(body) < _ON_A_THREAD_FROM_BYTES:
                fields = read(request, body)
            else:
                fields = await run_in_threadpool(read, request, body, **_YIELDING)
            return await self.endpoint(fields)

        return handle


def _check_content_type(request: Request) -> None:
    """A page on any site can make a browser post a form, but the browser then sends an Origin header."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    is_json = media_type.startswith("application/") and media_type.endswith(("/json", "+json"))
    if not (is_json or (media_type in _UNCHOSEN_TYPES and "origin" not in request.headers)):
        raise RequestError("Send the body as JSON, with the header Content-Type: application/json.")


def _validated(body: bytes, schema: type[RequestObject], **parsers: Any) -> RequestObject:
    if not body:
        raise RequestError("The body is required.")
    try:
        return schema.model_validate(json.loads(body, **parsers), from_attributes=True)
    except pydantic.ValidationError as error:
        problems = [{**problem, "loc": ("body", *problem["loc"])} for problem in error.errors()]
        raise RequestValidationError(problems) from None
    except json.JSONDecodeError as error:
        raise RequestError(f"The body is not valid JSON: {error.msg} at character {error.pos}.") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
