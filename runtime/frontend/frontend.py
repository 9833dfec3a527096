"""From a request to an engine job, with a collector for its output."""

from __future__ import annotations

import dataclasses
import functools
import threading
from typing import TYPE_CHECKING, Any, Iterator, NamedTuple, Sequence

from ..bundle.manifest import Task
from ..errors import EngineboxError, RequestError
from ..grammar.builder import Grammar
from ..grammar.matcher import GrammarCompiler
from ..options import Capacity
from ..protocol import PromptImage
from ..sampling.params import SamplingParams
from .admission import Admission
from .chat import RESERVED_VARIABLES, ChatEncoder
from .conversation import for_template
from .infill import filling_the_middle
from .markup import MISTRAL_THINK_TOKENS
from .options import FrontendOptions
from .output_collector import OutputCollector
from .reasoning import expectation_after, grammar_has_marker, may_reason
from .reply_grammar import (
    after_free_reasoning,
    answer_expression,
    output_expression,
    strict_places,
    with_enforceable_parameters,
)
from .reply_parser import Expectation, marker_pieces
from .request import ChatRequest, CompletionRequest, Conversation, ImagePart, ThoughtPart, Tool
from .tool_formats.detection import FORMATS, ToolSupport, check_parser, detect_tool_support
from .tool_formats.grammar_writer import GrammarWriter

if TYPE_CHECKING:
    from .retrieval import Retrieval

_REMEMBERED_GRAMMARS = 16
_USES = {
    "generate": "generates text. Use it with generate, chat or stream",
    "embed": "makes embeddings. Use it with embed or score",
    "score": "scores pairs of texts. Use it with score",
}


class ChatPrompt(NamedTuple):
    ids: list[int]
    images: list[PromptImage]


class Frontend:
    """Checks requests in full, so that a job which it returns can start. It never touches the engine.

    Its methods block, on tokenising, compiling grammars and fetching images. Any thread may call them.
    """

    def __init__(
        self, encoder: ChatEncoder, capacity: Capacity, options: FrontendOptions | None = None
    ) -> None:
        self._options = options = options or FrontendOptions()
        check_parser(options.tool_call_parser, encoder)
        if reserved := [name for name in RESERVED_VARIABLES if name in options.template_variables]:
            raise EngineboxError(
                f"--default-chat-template-kwargs cannot set {reserved[0]}, which is a field of each request."
            )
        self.tokenizer = encoder.tokenizer
        self.chat_template = encoder.source
        self.capacity = capacity
        bundle = self.tokenizer.bundle
        self._encoder = encoder
        self._vision = bundle.manifest.vision
        self._vision_left_out = bundle.manifest.vision_left_out
        self._admission = Admission(bundle.manifest, capacity, options.seed, options.sampling)
        pooling = bundle.manifest.pooling
        self._retrieval = None
        if pooling:
            from .retrieval import Retrieval  # it needs NumPy, which a server of other models starts without

            self._retrieval = Retrieval(self.tokenizer, pooling, self._admission, capacity.max_model_len)
        self._image_decoding = threading.Lock()
        self._grammar_compiler = GrammarCompiler(bundle)
        # Batches and agents send one schema many times, and checking it means compiling it.
        self._check_grammar = functools.lru_cache(_REMEMBERED_GRAMMARS)(self._compile_and_discard)

    def complete(self, request: CompletionRequest) -> Iterator[OutputCollector]:
        """One job for each prompt. They are made as they are asked for, so a caller can stop at a limit."""
        self._require("generate")
        if request.suffix:
            request = filling_the_middle(request, self.tokenizer)
        builder = Grammar(
            "structured_outputs", self.tokenizer, strict_places(request, (), self._options.strict_schemas)
        )
        expression = output_expression(builder, request)
        grammar = expression and self._finish_grammar(builder, expression)
        for prompt in request.prompts:
            text = prompt if isinstance(prompt, str) else None
            ids = self.encode_text(prompt, request.add_special_tokens) if isinstance(prompt, str) else prompt
            job = self._admission.admit(ids, request.params, "prompt", request.default_max_tokens, grammar)
            yield OutputCollector(
                job,
                request.params,
                self.tokenizer,
                continues_prompt=True,
                prompt_text=text,
                unenforced=builder.unenforced,
            )

    def chat(self, request: ChatRequest) -> OutputCollector:
        self._require("generate")
        request = _with_allowed_tools(request)
        tools = self._callable_tools(request)
        tool_format = self._tool_support.format
        conversation = request.conversation
        if not tools and not self._tool_support.lists_tools:
            # Our own instructions would invite calls that nobody parses.
            conversation = dataclasses.replace(conversation, tools=())
        prompt = self.encode_chat(conversation)

        writer = GrammarWriter(
            "tools", self.tokenizer, strict_places(request, tools, self._options.strict_schemas)
        )
        tools = with_enforceable_parameters(writer, tools, request.tool_choice)
        expected = self._expectation(request, tools, prompt.ids)
        whole_reply_marker = tool_format.answer_marker or expected.reasoning.end
        covers_reply = grammar_has_marker(request, whole_reply_marker, self.tokenizer)
        reasons_first = not covers_reply and may_reason(expected, self._encoder.model_reasons)
        expression = answer_expression(writer, request, tools, tool_format, starts_answer=reasons_first)
        if expression and reasons_first:
            expression = after_free_reasoning(writer, expression, expected)
        grammar = expression and self._finish_grammar(writer, expression)
        if request.tool_choice.mode == "required" or request.response_schema is not None:
            # The grammar starts a call or an answer of its own, whatever the prompt has begun.
            expected = dataclasses.replace(expected, answer_so_far="")

        params = self._stopping_after_calls(request.params) if tools else request.params
        job = self._admission.admit(
            prompt.ids, params, "messages", request.default_max_tokens, grammar, prompt.images
        )
        pieces = [
            piece for marker in tool_format.visible_markers(expected) for piece in marker_pieces(marker)
        ]
        marker_ids = map(self.tokenizer.control_token_id, pieces)
        return OutputCollector(
            job,
            request.params,
            self.tokenizer,
            continues_prompt=conversation.continue_final_message,
            new_parser=functools.partial(tool_format.parser, expected),
            shown_tokens=[token for token in marker_ids if token is not None],
            grammar_exempts_reasoning=bool(grammar) and reasons_first,
            unenforced=writer.unenforced,
        )

    def retrieval(self, *tasks: Task) -> Retrieval:
        """Refuses a model whose task is none of these."""
        self._require(*tasks)
        assert self._retrieval is not None
        return self._retrieval

    def encode_text(self, text: str, add_special_tokens: bool, max_tokens: int | None = None) -> list[int]:
        """Refuses text that cannot possibly fit in `max_tokens`, which is by default the context length."""
        self.tokenizer.check_could_fit(len(text), max_tokens or self.capacity.max_model_len, "prompt")
        return self.tokenizer.encode(text, add_special_tokens)

    def encode_chat(self, conversation: Conversation, max_tokens: int | None = None) -> ChatPrompt:
        """The prompt for a conversation. `max_tokens` is as in `encode_text`."""
        limit = max_tokens or self.capacity.max_model_len
        images = self._checked_images(conversation)
        self._check_thought_parts(conversation)
        continues = conversation.continue_final_message
        if not conversation.messages:
            raise RequestError("messages is empty. Send at least one message.", "messages")
        if continues and conversation.add_generation_prompt:
            raise RequestError(
                "add_generation_prompt and continue_final_message cannot both be true. Leave one out.",
                "continue_final_message",
            )
        support = self._tool_support
        turns, tools = for_template(conversation.messages, conversation.tools, support)
        ids = self._encoder.encode(
            turns,
            add_generation_prompt=conversation.add_generation_prompt is not False and not continues,
            template_variables=self._template_variables(conversation),
            tools=tools,
            continue_final_message=continues,
            max_tokens=limit,
            own_markers=() if support.writes_calls else (support.format.opener,),
        )
        return self._with_images(ids, images, limit) if images else ChatPrompt(ids, [])

    def decode(self, tokens: Sequence[int]) -> str:
        self._admission.check_prompt_ids(tokens, "tokens")
        return self.tokenizer.decode(tokens)

    def _require(self, *tasks: Task) -> None:
        """For `LLM`. The server has refused already, and named a route."""
        task = self.tokenizer.bundle.manifest.task
        if task not in tasks:
            raise RequestError(f"This model {_USES[task]}.", "model")

    @functools.cached_property
    def _tool_support(self) -> ToolSupport:
        return detect_tool_support(self._encoder, self._options.tool_call_parser)

    def _template_variables(self, conversation: Conversation) -> dict[str, Any]:
        tool_format = self._tool_support.format
        effort, known = conversation.reasoning_effort, tool_format.reasoning_efforts
        if effort is None:
            return {**self._options.template_variables, **conversation.chat_template_kwargs}
        if known and effort not in known:
            raise RequestError(
                f"reasoning_effort is {effort}, but this model knows only {', '.join(known)}.",
                "reasoning_effort",
            )
        # As in vLLM, so that it also switches the templates that know only on and off.
        implied = {"reasoning_effort": effort, tool_format.thinking_switch: effort != "none"}
        return {**self._options.template_variables, **implied, **conversation.chat_template_kwargs}

    def _stopping_after_calls(self, params: SamplingParams) -> SamplingParams:
        stop_token = self.tokenizer.control_token_id(self._tool_support.format.stop_marker or "")
        if stop_token is None or params.ignore_eos:
            return params
        return dataclasses.replace(params, stop_token_ids=[*params.stop_token_ids, stop_token])

    def _callable_tools(self, request: ChatRequest) -> Sequence[Tool]:
        tools, choice = request.conversation.tools, request.tool_choice
        names = [tool.name for tool in tools]
        if len(set(names)) < len(names):
            raise RequestError(f"tools has two functions named {max(names, key=names.count)}.", "tools")
        if choice.name is not None:
            if choice.name not in names:
                raise RequestError(
                    f"tool_choice names {choice.name}, which is not among the tools.", "tool_choice"
                )
            return [tools[names.index(choice.name)]]
        if choice.mode == "required" and not tools:
            raise RequestError("tool_choice is required, but there are no tools.", "tool_choice")
        if choice.mode == "auto" and tools and not self._tool_support.can_parse:
            known = ", ".join(sorted({each.name for each in FORMATS}))
            raise RequestError(
                f"This model's chat template writes tool calls in none of the known formats ({known}), "
                'so tool_choice cannot be "auto". Use "required", "none" or a named function.',
                "tool_choice",
            )
        return [] if choice.mode == "none" else tools

    def _expectation(self, request: ChatRequest, tools: Sequence[Tool], prompt: list[int]) -> Expectation:
        return dataclasses.replace(
            expectation_after(prompt, request.conversation, self._encoder.reasoning_markers, self.tokenizer),
            tool_names={tool.name for tool in tools},
            parameters={tool.name: tool.parameters for tool in tools if tool.parameters},
            strict_tools={tool.name for tool in tools if tool.strict},
            only_calls=request.tool_choice.mode == "required",
            parallel_calls=request.tool_choice.parallel,
        )

    def _finish_grammar(self, builder: Grammar, expression: str) -> str:
        grammar = builder.finish(expression)
        self._check_grammar(grammar, builder.request_field)
        return grammar

    def _compile_and_discard(self, grammar: str, field: str) -> None:
        """The engine compiles the grammar for itself, but by then it is too late to refuse the request."""
        self._grammar_compiler.compile(grammar, field)

    def _check_thought_parts(self, conversation: Conversation) -> None:
        parts = (part for message in conversation.messages for part in message.content)
        thought = next((part for part in parts if isinstance(part, ThoughtPart)), None)
        if thought and self._encoder.reasoning_markers != MISTRAL_THINK_TOKENS:
            raise RequestError(
                f"{thought.field} is a thought, which only Mistral's reasoning models take in a system message. "
                "Send it as text.",
                thought.field,
            )

    def _checked_images(self, conversation: Conversation) -> list[ImagePart]:
        images = conversation.images
        limit = self._options.max_images
        if len(images) > limit:
            raise RequestError(f"messages has {len(images)} images, and the limit is {limit}.", "messages")
        if images and self._vision is None:
            field = images[0].field
            reason = f", because {self._vision_left_out}" if self._vision_left_out else ""
            raise RequestError(
                f"{field} is an image, but this model takes only text{reason}. Leave it out.", field
            )
        for message in conversation.messages:
            if message.role != "user" and message.images:
                field = message.images[0].field
                raise RequestError(f"{field} is an image, which only a user message can hold.", field)
        return images

    def _with_images(self, ids: list[int], images: list[ImagePart], max_tokens: int) -> ChatPrompt:
        # Imported here, so that serving text never loads Pillow.
        from .image_prompts import expand_image_tokens
        from .image_sources import load_image_files

        assert self._vision is not None
        files = load_image_files(images, self._options.allowed_media_domains)
        with self._image_decoding:  # one request at a time, since an image can briefly take a gigabyte
            return ChatPrompt(*expand_image_tokens(ids, files, self._vision, max_tokens))


def _with_allowed_tools(request: ChatRequest) -> ChatRequest:
    allowed, conversation = request.tool_choice.allowed, request.conversation
    if allowed is None:
        return request
    if unknown := set(allowed) - {tool.name for tool in conversation.tools}:
        raise RequestError(f"tool_choice names {min(unknown)}, which is not among the tools.", "tool_choice")
    tools = [tool for tool in conversation.tools if tool.name in allowed]
    return dataclasses.replace(request, conversation=dataclasses.replace(conversation, tools=tools))
