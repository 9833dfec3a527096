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

_ON_A_THREAD_FROM_BYTES = 1 << 14
# The parser gives up the GIL only while it calls Python code.
_YIELDING = {"parse_int": lambda text: int(text), "parse_float": lambda text: float(text)}


class JsonRoute(APIRoute):
    """An endpoint that takes a body must be async, and take nothing else."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        usual_handler = super().get_route_handler()
        if self.body_field is None:
            return usual_handler
        schema: Any = self.body_field.field_info.annotation

        async def handle(request: Request) -> Response:
            body = await request.body()
            if not body or not _is_json(request.headers.get("content-type", "")):
                return await usual_handler(request)  # which says what is wrong
            if len(body) < _ON_A_THREAD_FROM_BYTES:
                fields = _validated(body, schema)
            else:
                fields = await run_in_threadpool(_validated, body, schema, **_YIELDING)
            return await self.endpoint(fields)

        return handle


def _is_json(content_type: str) -> bool:
    kind, _, subtype = content_type.partition(";")[0].strip().lower().partition("/")
    return kind == "application" and subtype.rpartition("+")[2] == "json"


def _validated(body: bytes, schema: type[pydantic.BaseModel], **parsers: Any) -> pydantic.BaseModel:
    try:
        return schema.model_validate(json.loads(body, **parsers), from_attributes=True)
    except pydantic.ValidationError as error:
        problems = [{**problem, "loc": ("body", *problem["loc"])} for problem in error.errors()]
        raise RequestValidationError(problems) from None
    except json.JSONDecodeError as error:
        raise RequestError(f"The body is not valid JSON: {error.msg} at character {error.pos}.") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
