"""The routes that speak to the model."""

from typing import Callable

from fastapi import FastAPI, Response

from .errors import json_response
from .model import ServedModel
from .replies import Json, ReplyFormat
from .schemas import ChatRequest, CompletionRequest


def add_model_routes(app: FastAPI, model: ServedModel, respond: Callable[[ReplyFormat], Response]) -> None:
    def describe(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": model.created,
            "owned_by": "enginebox",
            "max_model_len": model.capacity.max_model_len,
        }

    @app.post("/v1/chat/completions")
    async def create_chat_completion(request: ChatRequest) -> Response:
        return respond(await model.prepare_chat(request))

    @app.post("/v1/completions")
    async def create_completion(request: CompletionRequest) -> Response:
        return respond(await model.prepare_completion(request))

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [describe(name) for name in model.names]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        return json_response(describe(model.name_for(name)))
