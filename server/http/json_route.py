"""Parses and validates large bodies on a thread. FastAPI would do it on the event loop, while every stream waits."""

from __future__ import annotations

import json
from typing import Any, Callable, Coroutine

import pydantic
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

_ON_A_THREAD_FROM_BYTES = 1 << 14


class InvalidBody(HTTPException):
    """FastAPI lets only this kind of exception out of its parsing."""

    def __init__(self, error: pydantic.ValidationError) -> None:
        super().__init__(400)
        self.problems = [{**problem, "loc": ("body", *problem["loc"])} for problem in error.errors()]


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()
        if self.body_field is None:
            return handler
        schema: Any = self.body_field.field_info.annotation

        async def handle(request: Request) -> Response:
            return await handler(_JsonRequest(request, schema))

        return handle


class _JsonRequest(Request):
    def __init__(self, request: Request, schema: type[pydantic.BaseModel]) -> None:
        super().__init__(request.scope, request.receive)
        self._schema = schema

    async def json(self) -> Any:
        """FastAPI takes an instance of the route's schema as it is."""
        body = await self.body()
        if len(body) < _ON_A_THREAD_FROM_BYTES:
            return json.loads(body)
        return await run_in_threadpool(self._validated, body)

    def _validated(self, body: bytes) -> pydantic.BaseModel:
        # The parser gives up the GIL only while it calls Python code.
        fields = json.loads(body, parse_int=lambda text: int(text), parse_float=lambda text: float(text))
        try:
            return self._schema.model_validate(fields, from_attributes=True)
        except pydantic.ValidationError as error:
            raise InvalidBody(error) from None
