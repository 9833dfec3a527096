"""The OpenAI routes, and vLLM's /generate, /tokenize, /detokenize and /tokenizer_info."""

from typing import List, Optional, Union

import msgspec
from fastapi import Response
from starlette.concurrency import run_in_threadpool

from ...runtime.frontend.field_names import renamed_fields
from ...runtime.frontend.output_collector import OutputCollector
from ..errors import ErrorResponse, json_response
from ..http.openapi import Api
from ..model import ServedModel
from ..models import ServedModels
from ..stream_formats import JSON_LINES
from . import translate
from .chat_replies import ChatWriter
from .chat_schemas import ChatRequest, TokenizeRequest
from .replies import DONE, CompletionWriter, GenerateWriter
from .reply_schemas import (
    ChatCompletion,
    ChatCompletionChunk,
    Completion,
    CompletionChunk,
    DetokenizeResponse,
    GenerateResponse,
    Model,
    ModelList,
    TokenizeResponse,
    TokenizerInfo,
)
from .schemas import CompletionRequest, DetokenizeRequest, GenerateRequest


def add_routes(api: Api, models: ServedModels) -> None:
    _add_generation_routes(api, models)
    _add_tokenizer_routes(api, models)
    _add_model_routes(api, models)


def _add_generation_routes(api: Api, models: ServedModels) -> None:
    chat_replies = api.replies(ChatCompletion, [ChatCompletionChunk, ErrorResponse], DONE)
    completion_replies = api.replies(Completion, [CompletionChunk, ErrorResponse], DONE)

    async def complete(
        model: ServedModel, request: Union[CompletionRequest, GenerateRequest]
    ) -> List[OutputCollector]:
        if request.logit_bias:  # each of thousands of entries is checked
            translated = await run_in_threadpool(translate.completion_request, request)
        else:
            translated = translate.completion_request(request)
        return await model.complete(translated, request.return_token_ids)

    @api.post("/v1/chat/completions", responses=chat_replies)
    async def create_chat_completion(request: ChatRequest) -> Response:
        model = models.find(request.model, "generate")
        with renamed_fields(translate.field_names(request)):
            # On a thread, since a conversation can have thousands of messages.
            output = await model.chat(await run_in_threadpool(translate.chat_request, request))
        return model.respond(ChatWriter(request, model.name_for(request.model), [output]))

    @api.post("/v1/completions", responses=completion_replies)
    async def create_completion(request: CompletionRequest) -> Response:
        model = models.find(request.model, "generate")
        with renamed_fields(translate.field_names(request)):
            outputs = await complete(model, request)
        return model.respond(CompletionWriter(request, model.name_for(request.model), outputs))

    generate_replies = api.replies(GenerateResponse)
    generate_replies[200]["content"][JSON_LINES.content_type] = {}

    @api.post("/generate", responses=generate_replies)
    async def generate(request: GenerateRequest) -> Response:
        model = models.find(request.model, "generate")
        with renamed_fields(translate.field_names(request)):
            outputs = await complete(model, request)
        return model.respond(GenerateWriter(request, model.name_for(request.model), outputs))


def _add_tokenizer_routes(api: Api, models: ServedModels) -> None:
    @api.post("/tokenize", responses=api.replies(TokenizeResponse))
    async def tokenize(request: TokenizeRequest) -> Response:
        model = models.find(request.model)
        frontend = model.frontend
        if request.prompt is None:
            ids = await model.tokenize_chat(await run_in_threadpool(translate.conversation, request))
        else:
            ids = await model.tokenize_text(request.prompt, request.add_special_tokens is not False)
        pieces = None
        if request.return_token_strs:
            pieces = await run_in_threadpool(lambda: [frontend.tokenizer.piece(token) for token in ids])
        return json_response(TokenizeResponse(len(ids), frontend.capacity.max_model_len, ids, pieces))

    @api.post("/detokenize", responses=api.replies(DetokenizeResponse))
    async def detokenize(request: DetokenizeRequest) -> Response:
        frontend = models.find(request.model).frontend
        return json_response(DetokenizeResponse(await run_in_threadpool(frontend.decode, request.tokens)))

    @api.get("/tokenizer_info", responses=api.replies(TokenizerInfo))
    async def tokenizer_info(model: Optional[str] = None) -> Response:
        frontend = models.find(model).frontend
        # The class of transformers that loads a bundle's tokenizer.json.
        info = TokenizerInfo(
            "PreTrainedTokenizerFast", frontend.capacity.max_model_len, frontend.chat_template
        )
        special_tokens = frontend.tokenizer.bundle.manifest.vocabulary.special_tokens
        return json_response({**special_tokens, **msgspec.to_builtins(info)})


def _add_model_routes(api: Api, models: ServedModels) -> None:
    def describe(name: str) -> Model:
        model = models.find(name)
        return Model(
            model.name_for(name),
            model.created,
            "enginebox",
            model.task,
            model.frontend.capacity.max_model_len,
            model.parent,
        )

    @api.get("/v1/models", responses=api.replies(ModelList))
    async def list_models() -> Response:
        return json_response(ModelList([describe(name) for name in models.names]))

    @api.get("/v1/models/{name:path}", responses=api.replies(Model))
    async def retrieve_model(name: str) -> Response:
        return json_response(describe(name))
