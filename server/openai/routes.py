"""The routes that speak to the model."""

from typing import Callable

from fastapi import APIRouter, FastAPI, Response

from ..errors import ERROR_RESPONSES, json_response
from ..model import ServedModel
from .chat_schemas import ChatRequest, TokenizeRequest
from .replies import Json, ReplyFormat
from .schemas import CompletionRequest, DetokenizeRequest, GenerateRequest


def add_model_routes(app: FastAPI, model: ServedModel, respond: Callable[[ReplyFormat], Response]) -> None:
    router = APIRouter(responses=ERROR_RESPONSES)

    def describe(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": model.created,
            "owned_by": "enginebox",
            "max_model_len": model.capacity.max_model_len,
        }

    @router.post("/v1/chat/completions")
    async def create_chat_completion(request: ChatRequest) -> Response:
        return respond(await model.prepare_chat(request))

    @router.post("/v1/completions")
    async def create_completion(request: CompletionRequest) -> Response:
        return respond(await model.prepare_completion(request))

    @router.post("/generate")
    async def generate(request: GenerateRequest) -> Response:
        return respond(await model.prepare_generate(request))

    @router.post("/tokenize")
    async def tokenize(request: TokenizeRequest) -> Response:
        return json_response(await model.tokenize(request))

    @router.post("/detokenize")
    def detokenize(request: DetokenizeRequest) -> Response:
        return json_response(model.detokenize(request))

    @router.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [describe(name) for name in model.names]})

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        return json_response(describe(model.name_for(name)))

    app.include_router(router)
