"""The served model as every protocol's routes see it: the frontend on worker threads, and the server's limits."""

from __future__ import annotations

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from ..runtime.errors import RequestError
from ..runtime.frontend.frontend import Frontend
from ..runtime.frontend.output_collector import OutputCollector
from ..runtime.frontend.request import ChatRequest, CompletionRequest, Conversation
from .engine.client import EngineClient
from .http.backpressure import refusal_for_images
from .http.generation import GenerationResponse
from .http.reply_writer import ReplyWriter
from .monitoring.metrics import Metrics

_Result = TypeVar("_Result")

_MAX_CHOICES_PER_REQUEST = 2048
_MAX_ECHOED_TOKENS = 1 << 20
# Clients count tokens to learn whether a text fits, so counting takes more text than a small context does.
_TOKENIZE_AT_LEAST = 1 << 14
_IMAGE_THREADS = 16


class ServedModel:
    """The frontend blocks, so it runs on threads: a long prompt then delays no stream."""

    def __init__(self, names: list[str], frontend: Frontend, engine: EngineClient, metrics: Metrics) -> None:
        self.names = names
        self.frontend = frontend
        self.created = int(time.time())
        self._engine = engine
        self._metrics = metrics
        self._tokenize_limit = max(frontend.capacity.max_model_len, _TOKENIZE_AT_LEAST)
        # Separate from the threads for text, which slow hosts and large images would otherwise use up.
        self._image_threads = ThreadPoolExecutor(_IMAGE_THREADS, "images")

    def name_for(self, asked: str | None) -> str:
        """The name to put in the reply to a request that asks for this model."""
        if asked and asked not in self.names:
            raise RequestError(
                f"The model '{asked}' does not exist. This server has: {', '.join(self.names)}.",
                "model",
                "model_not_found",
            )
        return asked or self.names[0]

    async def complete(self, request: CompletionRequest) -> list[OutputCollector]:
        return await run_in_threadpool(self._complete_within_limits, request)

    async def chat(self, request: ChatRequest) -> OutputCollector:
        return await self._run_for(request.conversation, self.frontend.chat, request)

    async def tokenize_text(self, text: str, add_special_tokens: bool) -> list[int]:
        return await run_in_threadpool(
            self.frontend.encode_text, text, add_special_tokens, self._tokenize_limit
        )

    async def tokenize_chat(self, conversation: Conversation) -> list[int]:
        prompt = await self._run_for(
            conversation, self.frontend.encode_chat, conversation, self._tokenize_limit
        )
        return prompt.ids

    def respond(self, reply: ReplyWriter) -> Response:
        """The response that runs the reply's jobs."""
        image_bytes = sum(output.job.image_bytes for output in reply.outputs)
        refusal = refusal_for_images(image_bytes, self._engine, self._metrics)
        return refusal or GenerationResponse(self._engine, self._metrics, reply)

    async def _run_for(
        self, conversation: Conversation, function: Callable[..., _Result], *arguments: Any
    ) -> _Result:
        if conversation.images:
            return await asyncio.get_running_loop().run_in_executor(self._image_threads, function, *arguments)
        return await run_in_threadpool(function, *arguments)

    def _complete_within_limits(self, request: CompletionRequest) -> list[OutputCollector]:
        params = request.params
        if len(request.prompts) * params.width > _MAX_CHOICES_PER_REQUEST:
            raise RequestError(
                f"{len(request.prompts)} prompts with n = {params.width} make more than "
                f"{_MAX_CHOICES_PER_REQUEST} choices. Send them in several requests.",
                "prompt",
            )
        outputs = []
        echoed = 0
        for output in self.frontend.complete(request):
            echoed += len(output.job.prompt) * params.n if params.echo else 0
            if echoed > _MAX_ECHOED_TOKENS:
                raise RequestError(
                    f"echo would repeat over {_MAX_ECHOED_TOKENS} tokens. Ask for less.", "echo"
                )
            outputs.append(output)
        return outputs
