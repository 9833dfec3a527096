"""Translates request bodies into the frontend's requests."""

from __future__ import annotations

import dataclasses
from typing import Any

from ...runtime.errors import RequestError
from ...runtime.frontend import request as frontend
from ...runtime.frontend.chat_dicts import read_messages, read_tool_choice, read_tools
from ...runtime.sampling.params import SamplingParams
from .chat_schemas import ChatRequest, Conversation
from .schemas import CompletionRequest, GenerateRequest, GenerationRequest, SamplingRequest

_DEFAULT_COMPLETION_TOKENS = 16  # as in OpenAI's API
_PARAMS = {field.name for field in dataclasses.fields(SamplingParams)}
_SHARED_FIELDS = _PARAMS & set(GenerationRequest.model_fields)


def field_names(request: GenerationRequest) -> dict[str, str]:
    """The frontend's field names that this request spells differently."""
    names = {"response_schema": "response_format"}
    if isinstance(request, ChatRequest) and request.max_completion_tokens is not None:
        names["max_tokens"] = "max_completion_tokens"
    return names


def completion_request(request: CompletionRequest | GenerateRequest) -> frontend.CompletionRequest:
    if isinstance(request, GenerateRequest):
        prompts: list[Any] = [request.prompt]
        params, suffix = sampling_params(request, echo=True), ""
    else:
        prompts = request.prompt
        params, suffix = (
            sampling_params(request, logprobs=request.logprobs, echo=request.echo),
            request.suffix,
        )
    return frontend.CompletionRequest(
        prompts,
        params,
        _response_schema(request),
        request.add_special_tokens,
        _DEFAULT_COMPLETION_TOKENS,
        suffix,
        _is_strict(request),
    )


def chat_request(request: ChatRequest) -> frontend.ChatRequest:
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    params = sampling_params(
        request,
        logprobs=(request.top_logprobs or 0) if request.logprobs else None,
        max_tokens=request.max_completion_tokens or request.max_tokens,
    )
    choice = request.tool_choice if isinstance(request.tool_choice, str) else request.tool_choice.model_dump()
    tool_choice = read_tool_choice(choice, request.parallel_tool_calls)
    return frontend.ChatRequest(
        conversation(request),
        params,
        tool_choice,
        _response_schema(request),
        strict_schema=_is_strict(request),
    )


def conversation(request: Conversation) -> frontend.Conversation:
    """Messages and tools go through the same reader as `LLM.chat`'s, so the two cannot differ."""
    return frontend.Conversation(
        read_messages(message.model_dump() for message in request.messages),
        read_tools(tool.as_sent for tool in request.tools),
        request.add_generation_prompt,
        request.continue_final_message,
        request.chat_template_kwargs,
        request.reasoning_effort,
    )


def sampling_params(request: SamplingRequest, **overrides: Any) -> SamplingParams:
    fields = {name: getattr(request, name) for name in _SHARED_FIELDS & type(request).model_fields.keys()}
    if request.structured_outputs:
        fields["structured_outputs"] = request.structured_outputs.model_dump(by_alias=True)
    return SamplingParams(**{**fields, **overrides})


def _response_schema(request: GenerationRequest) -> frontend.JsonSchema | None:
    if request.response_format.type == "text":
        return None
    named = request.response_format.json_schema
    return named.json_schema if named else {"type": "object"}


def _is_strict(request: GenerationRequest) -> bool:
    named = request.response_format.json_schema
    return named is not None and named.strict
