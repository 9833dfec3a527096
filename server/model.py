"""The served model as routes see it: turns request bodies into checked jobs."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

from starlette.concurrency import run_in_threadpool

from ..runtime.errors import RequestError
from ..runtime.frontend.admission import Admission
from ..runtime.frontend.chat import ChatEncoder
from ..runtime.frontend.output_collector import Transcript
from ..runtime.frontend.reply_parser import END_THINK, THINK, Expectation
from ..runtime.frontend.tool_formats import HERMES
from ..runtime.grammars import Grammar
from ..runtime.guides import Guides
from ..runtime.options import Capacity
from ..runtime.params import SamplingParams
from ..runtime.tokenizer import Tokenizer
from .chat_grammar import chat_grammar
from .chat_prompts import ChatPrompt, ChatPrompts
from .openai.chat_replies import ChatFormat
from .openai.chat_schemas import ChatRequest, TokenizeRequest
from .openai.replies import CompletionFormat, GenerateFormat, Json
from .openai.schemas import CompletionRequest, DetokenizeRequest, GenerateRequest, GenerationRequest

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's
_MAX_CHOICES_PER_REQUEST = 2048
_MAX_ECHOED_TOKENS = 1 << 20
# Clients count tokens to learn whether a text fits, so /tokenize takes more than a small context does.
_TOKENIZE_AT_LEAST = 1 << 14
_PARAMS = {field.name for field in dataclasses.fields(SamplingParams)}
_SHARED_FIELDS = _PARAMS & set(GenerationRequest.model_fields)


@dataclasses.dataclass
class ServedModel:
    """Its work on text runs in threads, so that a long prompt holds up no stream."""

    names: list[str]
    capacity: Capacity
    tokenizer: Tokenizer
    chat: ChatEncoder
    admission: Admission
    picture_hosts: tuple[str, ...] = ()
    created: int = dataclasses.field(default_factory=lambda: int(time.time()))

    def __post_init__(self) -> None:
        self._guides = Guides(self.tokenizer.bundle)
        self._prompts = ChatPrompts(self.chat, self.tokenizer.bundle.manifest.vision, self.picture_hosts)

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
        params = _params(request, logprobs=request.logprobs, echo=request.echo)
        transcripts = await run_in_threadpool(self._continuations, request, request.prompt, params)
        return CompletionFormat(request, name, transcripts)

    async def prepare_generate(self, request: GenerateRequest) -> GenerateFormat:
        name = self.name_for(request.model)
        params = _params(request, echo=True)
        transcripts = await run_in_threadpool(self._continuations, request, [request.prompt], params)
        return GenerateFormat(request, name, transcripts)

    async def prepare_chat(self, request: ChatRequest) -> ChatFormat:
        name = self.name_for(request.model)
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        params = _params(
            request,
            logprobs=(request.top_logprobs or 0) if request.logprobs else None,
            max_tokens=request.max_completion_tokens or request.max_tokens,
        )
        hides_tools = request.tool_choice == "none" and not self._prompts.tool_support.lists_tools
        prompt = await self._prompts.prompt(
            request, [] if hides_tools else request.tools, self.capacity.max_model_len
        )
        transcript, expected = await run_in_threadpool(self._chat_reply, request, prompt, params)
        return ChatFormat(request, name, [transcript], expected)

    async def tokenize(self, request: TokenizeRequest) -> Json:
        self.name_for(request.model)
        limit = max(self.capacity.max_model_len, _TOKENIZE_AT_LEAST)
        if request.prompt is None:
            ids, _ = await self._prompts.prompt(request, request.tools, limit)
        else:
            ids = await run_in_threadpool(
                self._encode, request.prompt, request.add_special_tokens is not False, limit
            )
        return {
            "count": len(ids),
            "max_model_len": self.capacity.max_model_len,
            "tokens": ids,
            "token_strs": list(map(self.tokenizer.piece, ids)) if request.return_token_strs else None,
        }

    def detokenize(self, request: DetokenizeRequest) -> Json:
        self.name_for(request.model)
        self.admission.check_prompt_ids(request.tokens, "tokens")
        return {"prompt": self.tokenizer.decode(request.tokens)}

    def _continuations(
        self,
        request: CompletionRequest | GenerateRequest,
        prompts: list[str | list[int]],
        params: SamplingParams,
    ) -> list[Transcript]:
        if len(prompts) * params.width > _MAX_CHOICES_PER_REQUEST:
            raise RequestError(
                f"{len(prompts)} prompts with n = {params.width} make more than {_MAX_CHOICES_PER_REQUEST} "
                "choices. Send them in several requests.",
                "prompt",
            )
        grammar = self._completion_grammar(request)
        transcripts = []
        echoed = 0
        for prompt in prompts:
            text = prompt if isinstance(prompt, str) else None
            ids = self._encode(prompt, request.add_special_tokens) if isinstance(prompt, str) else prompt
            job = self.admission.admit(ids, params, "prompt", _DEFAULT_COMPLETION_TOKENS, grammar)
            echoed += len(ids) * params.n if params.echo else 0
            if echoed > _MAX_ECHOED_TOKENS:
                raise RequestError(
                    f"echo would repeat over {_MAX_ECHOED_TOKENS} tokens. Ask for less.", "echo"
                )
            transcripts.append(Transcript(job, params, self.tokenizer, True, prompt_text=text))
        return transcripts

    def _completion_grammar(self, request: GenerationRequest) -> str | None:
        grammar = Grammar("response_format")
        demanded = request.demanded_output(grammar)
        return demanded and self._checked(grammar.finish(demanded), grammar.request_field)

    def _checked(self, grammar: str, field: str) -> str:
        """The engine compiles it again, but by then it is too late for a 400."""
        self._guides.compile(grammar, field)
        return grammar

    def _chat_reply(
        self, request: ChatRequest, prompt: ChatPrompt, params: SamplingParams
    ) -> tuple[Transcript, Expectation]:
        expected = self._expectation(request, prompt.ids)
        found = chat_grammar(request, expected, self.tokenizer, THINK in (self.chat.source or ""))
        grammar = self._checked(*found) if found else None
        try:
            job = self.admission.admit(
                prompt.ids, params, "messages", grammar=grammar, pictures=prompt.pictures
            )
        except RequestError as error:
            if error.param != "max_tokens" or request.max_completion_tokens is None:
                raise
            name = "max_completion_tokens"
            raise RequestError(str(error).replace("max_tokens", name), name, error.code) from None

        markers = (THINK, END_THINK, *(expected.tool_format.markers if expected.tool_format else ()))
        shown = [token for token in map(self.tokenizer.control_token_id, markers) if token is not None]
        return Transcript(
            job, params, self.tokenizer, request.continue_final_message, shown_tokens=shown
        ), expected

    def _expectation(self, request: ChatRequest, prompt: list[int]) -> Expectation:
        names = {function.name for function in request.callable_functions()}
        tool_format = self._prompts.tool_support.format
        if names and tool_format is None and request.tool_choice == "auto":
            raise RequestError(
                "This model's chat template writes tool calls in a format other than Hermes, Mistral or Llama 3, "
                'so tool_choice cannot be "auto". Use "required", "none" or a named function.',
                "tool_choice",
            )
        ending = self.tokenizer.decode(prompt[-len(END_THINK) * 2 :]).rstrip()
        return Expectation(
            may_think=not ending.endswith(END_THINK),
            is_thinking=ending.endswith(THINK),
            tool_format=(tool_format or HERMES) if names else None,
            tool_names=names,
            only_calls=bool(names) and request.tool_choice != "auto",
            parallel_calls=request.parallel_tool_calls,
        )

    def _encode(self, text: str, add_special_tokens: bool, limit: int | None = None) -> list[int]:
        self.tokenizer.check_could_fit(len(text), limit or self.capacity.max_model_len, "prompt")
        return self.tokenizer.encode(text, add_special_tokens)


def _params(request: GenerationRequest, **overrides: Any) -> SamplingParams:
    fields = {name: getattr(request, name) for name in _SHARED_FIELDS}
    if request.structured_outputs:
        fields["structured_outputs"] = request.structured_outputs.model_dump(by_alias=True)
    return SamplingParams(**{**fields, **overrides})
