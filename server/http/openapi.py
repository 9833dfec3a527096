"""Describes replies in /openapi.json.

Replies are msgspec structs, which cost less for each token than pydantic models do. FastAPI cannot describe
those, so routes refer to them by name, and their schemas are added when the document is first asked for.
"""

from __future__ import annotations

from typing import Any, Sequence

import msgspec
from fastapi import FastAPI

from ..errors import OPENAI_ERRORS, ErrorFormat
from .json_route import JsonRoute

_REFERENCE = "#/components/schemas/{name}"


class Api(FastAPI):
    def __init__(self, strict_fields: bool, **options: Any) -> None:
        super().__init__(**options)
        self.strict_fields = strict_fields
        self.router.route_class = JsonRoute
        self._reply_types: set[type] = set()

    def replies(
        self,
        whole: type,
        events: Sequence[type] = (),
        last_event: str | None = None,
        errors: ErrorFormat = OPENAI_ERRORS,
    ) -> dict[int | str, dict[str, Any]]:
        """A route's `responses`. A stream's events hold one of `events` as JSON, or the text `last_event`."""
        success = self._json_reply(whole, "The reply.")
        if events:
            success["description"] = "The reply or, with `stream`, server-sent events."
            success["content"]["text/event-stream"] = {"schema": self._event_schema(events, last_event)}
        return {
            200: success,
            "4XX": self._json_reply(errors.body_type, "The request is refused. The message says why."),
            "5XX": self._json_reply(errors.body_type, "The server failed, or is shutting down."),
        }

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is not None:
            return self.openapi_schema
        document = super().openapi()
        _, replies = msgspec.json.schema_components(self._reply_types, ref_template=_REFERENCE)
        schemas = document["components"]["schemas"]
        for request_object in schemas.values():
            request_object["additionalProperties"] = not self.strict_fields
        assert not schemas.keys() & replies.keys(), "a request model and a reply struct share a name"
        schemas.update(sorted(replies.items()))
        return document

    def _json_reply(self, body: type, description: str) -> dict[str, Any]:
        return {
            "description": description,
            "content": {"application/json": {"schema": self._reference(body)}},
        }

    def _event_schema(self, events: Sequence[type], last_event: str | None) -> dict[str, Any]:
        payload = {"anyOf": [self._reference(event) for event in events]}
        data: dict[str, Any] = {
            "type": "string",
            "contentMediaType": "application/json",
            "contentSchema": payload,
        }
        if last_event is not None:
            data = {"anyOf": [{"const": last_event}, data]}
        return {
            "description": "One event.",
            "type": "object",
            "required": ["data"],
            "properties": {"data": data},
        }

    def _reference(self, body: type) -> dict[str, str]:
        self._reply_types.add(body)
        return {"$ref": _REFERENCE.format(name=body.__name__)}
