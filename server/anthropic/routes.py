"""The routes of Anthropic's Messages API."""

from fastapi import Response
from starlette.concurrency import run_in_threadpool

from ...runtime.frontend.field_names import renamed_fields
from ..errors import ANTHROPIC_ERRORS, AnthropicErrorResponse, json_response
from ..http.openapi import Api
from ..models import ServedModels
from . import translate
from .replies import MessageWriter
from .reply_schemas import EVENTS, Message, TokenCount
from .schemas import CountTokensRequest, MessagesRequest


def add_routes(api: Api, models: ServedModels) -> None:
    message_replies = api.replies(Message, [*EVENTS, AnthropicErrorResponse], errors=ANTHROPIC_ERRORS)

    @api.post("/v1/messages", responses=message_replies)
    async def create_message(request: MessagesRequest) -> Response:
        model = models.find(request.model, "generate")
        with renamed_fields(translate.field_names(request)):
            output = await model.chat(await run_in_threadpool(translate.chat_request, request))
        return model.respond(MessageWriter(request, model.name_for(request.model), output))

    @api.post("/v1/messages/count_tokens", responses=api.replies(TokenCount, errors=ANTHROPIC_ERRORS))
    async def count_tokens(request: CountTokensRequest) -> Response:
        model = models.find(request.model, "generate")
        with renamed_fields(translate.field_names(request)):
            ids = await model.tokenize_chat(await run_in_threadpool(translate.conversation, request))
        return json_response(TokenCount(len(ids)))
