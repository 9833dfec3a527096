"""The served model as routes see it: turns request bodies into checked jobs."""

from __future__ import annotations

import dataclasses
import time

from starlette.concurrency import run_in_threadpool

from ..runtime.admission import Admission
from ..runtime.chat import ChatEncoder
from ..runtime.errors import RequestError
from ..runtime.options import Capacity
from ..runtime.params import SamplingParams
from ..runtime.tokenizer import Tokenizer
from ..runtime.transcript import Transcript
from .replies import ChatFormat, CompletionFormat
from .schemas import ChatRequest, CompletionRequest, GenerationRequest

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's
_MAX_CHOICES_PER_REQUEST = 2048
_SHARED_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} & set(
    GenerationRequest.model_fields
)


@dataclasses.dataclass
class ServedModel:
    names: list[str]
    capacity: Capacity
    tokenizer: Tokenizer
    chat: ChatEncoder
    admission: Admission
    created: int = dataclasses.field(default_factory=lambda: int(time.time()))

    def name_for(self, asked: str | None) -> str:
        if asked and asked not in self.names:
            raise RequestError(
                f"The model '{asked}' does not exist. This server has: {', '.join(self.names)}.",
                "model",
                "model_not_found",
            )
        return asked or self.names[0]

    async def prepare_completion(self, request: CompletionRequest) -> CompletionFormat:
        name = self.name_for(request.model)
        params = _params(request, logprobs=request.logprobs)
        if len(request.prompt) * params.n > _MAX_CHOICES_PER_REQUEST:
            raise RequestError(
                f"{len(request.prompt)} prompts with n = {params.n} make more than {_MAX_CHOICES_PER_REQUEST} "
                "choices. Send them in several requests.",
                "prompt",
            )
        transcripts = []
        for prompt in request.prompt:
            ids = await self.encode(prompt, request.add_special_tokens) if isinstance(prompt, str) else prompt
            job = self.admission.admit(ids, params, default_max_tokens=_DEFAULT_COMPLETION_TOKENS)
            transcripts.append(Transcript(job, params, self.tokenizer, continues_prompt=True))
        return CompletionFormat(request, name, transcripts)

    async def prepare_chat(self, request: ChatRequest) -> ChatFormat:
        name = self.name_for(request.model)
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        params = _params(
            request,
            logprobs=(request.top_logprobs or 0) if request.logprobs else None,
            max_tokens=request.max_completion_tokens or request.max_tokens,
        )
        messages = [message.for_template() for message in request.messages]
        ids = await run_in_threadpool(
            self.chat.encode, messages, request.add_generation_prompt, request.chat_template_kwargs
        )
        job = self.admission.admit(ids, params, "messages")
        return ChatFormat(request, name, [Transcript(job, params, self.tokenizer, continues_prompt=False)])

    async def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        self.tokenizer.check_could_fit(len(text), self.capacity.max_model_len, "prompt")
        return await run_in_threadpool(self.tokenizer.encode, text, add_special_tokens)


def _params(request: GenerationRequest, **overrides: int | None) -> SamplingParams:
    return SamplingParams(**{**{name: getattr(request, name) for name in _SHARED_FIELDS}, **overrides})
