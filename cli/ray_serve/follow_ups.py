"""Finds the replica that a request needs, because it refers to a response which only that replica has stored."""

from __future__ import annotations

import msgspec

from ...server.responses.ids import home_of
from .messages import Call

_ROUTE = "/v1/responses"


class _Item(msgspec.Struct):
    type: str | None = None
    role: str | None = None
    id: str | None = None


class _FollowUp(msgspec.Struct):
    previous_response_id: str | None = None
    input: str | list[_Item] | None = None


def home_of_call(call: Call) -> str | None:
    """None if any replica will do."""
    path = call.target.partition("?")[0]
    if path.startswith(f"{_ROUTE}/"):
        return home_of(path.split("/")[3])
    if path != _ROUTE:
        return None
    try:
        body = msgspec.json.decode(call.body, type=_FollowUp)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None  # the server will say what is wrong
    items = body.input if isinstance(body.input, list) else []
    # An item that is sent whole may have its id too, but needs nothing from the store.
    references = (item.id for item in items if item.type in ("item_reference", None) and not item.role)
    return home_of(body.previous_response_id or next(references, None) or "")
