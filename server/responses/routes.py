"""The routes of OpenAI's Responses API."""

from typing import Any, List, Literal, Optional, Tuple

import msgspec
from fastapi import Query, Response
from starlette.concurrency import run_in_threadpool
from typing_extensions import Annotated

from ...runtime.errors import RequestError
from ...runtime.frontend.field_names import renamed_fields
from ..errors import ErrorEvent, json_response
from ..http.error_handlers import NotFoundError
from ..http.openapi import Api
from ..http.preparation import current_preparation
from ..models import ServedModels
from . import translate
from .history import History, gather
from .replies import ResponseWriter, new_response
from .reply_schemas import EVENTS, DeletedResponse, ItemList, ResponseObject
from .schemas import ResponsesRequest
from .store import ResponseStore, StoredResponse


def add_routes(api: Api, models: ServedModels, store: ResponseStore) -> None:
    def begin(request: ResponsesRequest, name: str) -> Tuple[ResponseObject, History]:
        try:
            response = new_response(request, name)
            return response, gather(request, response.id, store)
        except UnicodeEncodeError:
            raise RequestError(
                "The body holds half of a surrogate pair, which is not text. Remove it."
            ) from None

    @api.post("/v1/responses", responses=api.replies(ResponseObject, [*EVENTS, ErrorEvent]))
    async def create_response(request: ResponsesRequest) -> Response:
        model = models.find(request.model, "generate")
        response, history = await run_in_threadpool(begin, request, model.name_for(request.model))
        await current_preparation.get().make_room_for(history.size)
        with renamed_fields(translate.FIELD_NAMES):
            output = await model.chat(await run_in_threadpool(translate.chat_request, request, history))
        return model.respond(ResponseWriter(request, response, history, output, store))

    _add_store_routes(api, store)


def _add_store_routes(api: Api, store: ResponseStore) -> None:
    """These are not async, so FastAPI runs them on a thread."""

    def stored(response_id: str) -> StoredResponse:
        response = store.get(response_id)
        if response is None:
            raise NotFoundError(f"Response with id '{response_id}' not found.")
        return response

    @api.get("/v1/responses/{response_id}", responses=api.replies(ResponseObject))
    def retrieve_response(response_id: str, stream: bool = False) -> Response:
        if stream:
            raise RequestError("stream is not supported for a stored response. Leave it out.", "stream")
        return Response(stored(response_id).body, media_type="application/json")

    @api.delete("/v1/responses/{response_id}", responses=api.replies(DeletedResponse))
    def delete_response(response_id: str) -> Response:
        stored(response_id)
        store.delete(response_id)
        return json_response(DeletedResponse(response_id))

    @api.get("/v1/responses/{response_id}/input_items", responses=api.replies(ItemList))
    def list_input_items(
        response_id: str,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
        after: Optional[str] = None,
    ) -> Response:
        items = stored(response_id).inputs[:: 1 if order == "asc" else -1]
        if after is not None:
            # If a client gave two items one id, the later counts, so that paging always ends.
            places = {item.id: place for place, item in enumerate(items)}
            if after not in places:
                raise NotFoundError(f"Item with id '{after}' not found.", "after")
            items = items[places[after] + 1 :]
        page = items[:limit]
        data: List[Any] = [msgspec.Raw(item.json) for item in page]
        first_id, last_id = (page[0].id, page[-1].id) if page else (None, None)
        return json_response(ItemList(data, first_id, last_id, has_more=len(items) > limit))
