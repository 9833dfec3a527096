"""A served model as every protocol's routes see it: the frontend on worker threads, and the server's limits."""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import functools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Callable, Iterator, Sequence, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from ..runtime.frontend.frontend import Frontend
from ..runtime.frontend.output_collector import OutputCollector
from ..runtime.frontend.request import (
    ChatRequest,
    CompletionRequest,
    Conversation,
    EmbedRequest,
    Prompt,
    ScoreRequest,
)
from .engine.client import EngineClient
from .http.backpressure import refusal_for_model
from .http.generation import GenerationResponse
from .http.reply_writer import ReplyWriter
from .image_requests import ImageRequests
from .monitoring.metrics import Metrics
from .options import ServerOptions
from .request_limits import RepetitionMeter, check_choices, check_inputs, within_token_limit

if TYPE_CHECKING:
    from ..runtime.frontend.retrieval import Retrieval

_Result = TypeVar("_Result")

# Clients count tokens to learn whether a text fits, so counting takes more text than a small context does.
_TOKENIZE_AT_LEAST = 1 << 14
_GRAMMAR_THREADS = 4
# A search query is tokenised in less time than it takes to hand it to a thread.
_TEXTS_ON_THE_LOOP = 2
_CHARS_ON_THE_LOOP = 512


class ServedModel:
    """The frontend blocks, so it runs on threads: a long prompt then delays no stream."""

    def __init__(
        self, options: ServerOptions, frontend: Frontend, engine: EngineClient, metrics: Metrics
    ) -> None:
        self.names = options.names
        self.parent: str | None = None
        """For a LoRA adapter, the name of the model that it adapts."""
        self.frontend = frontend
        self.task = frontend.tokenizer.bundle.manifest.task
        self.created = int(time.time())
        self._engine = engine
        self._metrics = metrics
        self._tokenize_limit = max(frontend.capacity.max_model_len, _TOKENIZE_AT_LEAST)
        takes_images = frontend.tokenizer.bundle.manifest.vision is not None
        self._images = ImageRequests(
            options.max_images if takes_images else 0, options.allowed_media_domains or ()
        )
        # Separate from the threads for plain requests, which slow grammars would otherwise use up.
        self._grammar_threads = ThreadPoolExecutor(_GRAMMAR_THREADS, "grammars")

    def with_adapter(self, name: str) -> ServedModel:
        """It shares this model's frontend, engine, limits and metrics."""
        adapted = copy.copy(self)
        adapted.names, adapted.parent = [name], self.names[0]
        return adapted

    def name_for(self, asked: str | None) -> str:
        """The name to put in the reply to a request that asks for this model."""
        return asked or self.names[0]

    async def complete(self, request: CompletionRequest, returns_prompt_ids: bool) -> list[OutputCollector]:
        check_choices(request.params, len(request.prompts))
        meter = RepetitionMeter(request.params, returns_prompt_ids)

        def prepare() -> list[OutputCollector]:
            outputs = []
            for output in self.frontend.complete(request):
                meter.add(output.job)
                outputs.append(output)
            return outputs

        return await self._on_a_thread(prepare, _is_constrained(request))

    async def chat(self, request: ChatRequest) -> OutputCollector:
        check_choices(request.params, prompts=1)

        def prepare(conversation: Conversation = request.conversation) -> OutputCollector:
            return self.frontend.chat(dataclasses.replace(request, conversation=conversation))

        if request.conversation.images:
            return await self._images.prepare(request.conversation, prepare)
        return await self._on_a_thread(prepare, _is_constrained(request) or bool(request.conversation.tools))

    @property
    def retrieval(self) -> Retrieval:
        return self.frontend.retrieval("embed", "score")

    async def embed(self, request: EmbedRequest) -> list[OutputCollector]:
        check_inputs(len(request.inputs), "input")
        return await _made(within_token_limit(self.retrieval.embed(request), "input"), request.inputs)

    async def score(self, request: ScoreRequest) -> list[OutputCollector]:
        check_inputs(len(request.documents), "documents")
        jobs = within_token_limit(self.retrieval.score(request), "documents")
        return await _made(jobs, [*request.queries, *request.documents])

    async def tokenize_text(self, text: str, add_special_tokens: bool) -> list[int]:
        return await run_in_threadpool(
            self.frontend.encode_text, text, add_special_tokens, self._tokenize_limit
        )

    async def tokenize_chat(self, conversation: Conversation) -> list[int]:
        encode = functools.partial(self.frontend.encode_chat, max_tokens=self._tokenize_limit)
        if conversation.images:
            return (await self._images.prepare(conversation, encode)).ids
        return (await run_in_threadpool(encode, conversation)).ids

    def respond(self, reply: ReplyWriter) -> Response:
        """The response that runs the reply's jobs."""
        for output in reply.outputs:
            output.job.adapter = self.names[0] if self.parent else None
        image_bytes = sum(output.job.image_bytes for output in reply.outputs)
        refusal = refusal_for_model(image_bytes, self._engine, reply.errors)
        return refusal or GenerationResponse(self._engine, self._metrics, reply)

    async def _on_a_thread(self, prepare: Callable[[], _Result], may_compile_grammar: bool) -> _Result:
        if may_compile_grammar:
            return await asyncio.get_running_loop().run_in_executor(self._grammar_threads, prepare)
        return await run_in_threadpool(prepare)


async def _made(jobs: Iterator[OutputCollector], texts: Sequence[Prompt]) -> list[OutputCollector]:
    """The jobs, whose texts are tokenised as they are asked for."""
    if len(texts) <= _TEXTS_ON_THE_LOOP and sum(map(len, texts)) <= _CHARS_ON_THE_LOOP:
        return list(jobs)
    return await run_in_threadpool(lambda: list(jobs))


def _is_constrained(request: ChatRequest | CompletionRequest) -> bool:
    return request.response_schema is not None or bool(request.params.structured_outputs)
