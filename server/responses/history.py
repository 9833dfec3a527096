"""Puts a request's conversation together from its own items and those that it refers to in the store.

The errors for an id that is not stored have OpenAI's own words, since clients match them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

import msgspec
from pydantic import TypeAdapter
from typing_extensions import Annotated

from ...runtime.errors import RequestError
from ..http.body_limits import MAX_BYTES
from ..http.error_handlers import NotFoundError
from ..http.unions import ByType
from . import ids
from .items import Item, ItemReference
from .schemas import ResponsesRequest
from .store import ResponseStore, StoredItem

# About as many as one body can hold. A conversation may not grow past that by being sent in pieces.
MAX_ITEMS = 1 << 14

_ITEM: TypeAdapter[Item] = TypeAdapter(Annotated[Item, ByType()], config={"defer_build": True})


@dataclass(frozen=True)
class History:
    items: list[StoredItem]
    inherited: int
    """How many of them came with `previous_response_id`."""

    @property
    def size(self) -> int:
        return sum(len(item.json) for item in self.items)

    def read(self) -> Iterator[tuple[Item, str]]:
        """Each item, with its path in the request."""
        for index, item in enumerate(self.items):
            own_index = index - self.inherited
            path = f"input[{own_index}]" if own_index >= 0 else f"previous_response_id[{index}]"
            yield _ITEM.validate_python(msgspec.json.decode(item.json)), path


def gather(request: ResponsesRequest, response_id: str, store: ResponseStore) -> History:
    items = _inherited(request.previous_response_id, store)
    inherited = len(items)
    referred = _referred([item.id for item in request.input if isinstance(item, ItemReference)], store)
    for item in request.input:
        if isinstance(item, ItemReference):
            items.append(referred[item.id])
            continue
        item.id = item.id or ids.item_id(response_id, item.type, len(items))
        items.append(StoredItem(item.id, msgspec.json.encode(item.model_dump(exclude_none=True))))

    history = History(items, inherited)
    if len(items) > MAX_ITEMS or history.size > MAX_BYTES:
        raise RequestError(
            f"With its stored items, input is over {MAX_ITEMS} items or {MAX_BYTES >> 20} MB. "
            "Start a new conversation.",
            "input",
            "context_length_exceeded",
        )
    return history


def _inherited(previous_id: str | None, store: ResponseStore) -> list[StoredItem]:
    if previous_id is None:
        return []
    previous = store.get(previous_id)
    if previous is None:
        raise RequestError(
            f"Previous response with id '{previous_id}' not found.",
            "previous_response_id",
            "previous_response_not_found",
        )
    return previous.items


def _referred(item_ids: list[str], store: ResponseStore) -> dict[str, StoredItem]:
    found: dict[str, StoredItem] = {}
    for item_id in item_ids:
        if item_id not in found and (response := store.get(ids.response_of(item_id) or "")):
            found.update((item.id, item) for item in response.items)
        if item_id not in found:
            raise NotFoundError(f"Item with id '{item_id}' not found.", "input")
    return found
