"""Translates request bodies into the frontend's requests."""

from __future__ import annotations

import json
from typing import Iterator, Literal

from ...runtime.errors import RequestError
from ...runtime.frontend.request import (
    ChatRequest,
    Conversation,
    ImagePart,
    Message,
    Tool,
    ToolCall,
    ToolChoice,
)
from ..openai.translate import sampling_params
from ..turns import in_turns, unpack_reasoning
from .schemas import (
    CountTokensRequest,
    ImageBlockParam,
    MessageParam,
    MessagesRequest,
    ResultBlock,
    TextBlockParam,
    ToolResultBlockParam,
)

# Claude Code starts its system prompt with this. It is meant for Anthropic's gateway, and since it differs from
# one request to the next, it would defeat the prefix cache.
_BILLING_BLOCK = "x-anthropic-billing-header:"
_TOOL_MODES: dict[str, Literal["auto", "required", "none"]] = {
    "auto": "auto",
    "any": "required",
    "tool": "required",
    "none": "none",
}


def field_names(request: CountTokensRequest) -> dict[str, str]:
    """The frontend's field names that this request spells differently."""
    return {
        "stop": "stop_sequences",
        "response_schema": "output_config.format",
        "reasoning_effort": "thinking" if _effort(request) == "none" else "output_config.effort",
    }


def chat_request(request: MessagesRequest) -> ChatRequest:
    choice, output_format = request.tool_choice, request.output_config.format
    return ChatRequest(
        conversation(request),
        sampling_params(request, max_tokens=None, stop=request.stop_sequences),
        ToolChoice(_TOOL_MODES[choice.type], choice.name, parallel=not choice.disable_parallel_tool_use),
        output_format.json_schema if output_format else None,
        # The field is required, so clients send the most that Claude could write, whatever our context length.
        default_max_tokens=request.max_tokens,
    )


def conversation(request: CountTokensRequest) -> Conversation:
    system = [block.text for block in request.system if not block.text.startswith(_BILLING_BLOCK)]
    messages = [Message("system", system)] if any(system) else []
    call_ids: set[str] = set()
    for index, message in enumerate(request.messages):
        messages += _messages(message, f"messages[{index}]", call_ids)
    turns = in_turns(messages)

    # The reply continues an assistant's last message, unless that has nothing to continue.
    is_prefilled = turns[-1].role == "assistant" and not turns[-1].tool_calls
    if is_prefilled and not any(turns[-1].content):
        is_prefilled, turns = False, turns[:-1]
    thinking = {"enable_thinking": request.thinking.type != "disabled"} if request.thinking else {}
    return Conversation(
        turns,
        _tools(request),
        continue_final_message=is_prefilled,
        chat_template_kwargs={**thinking, **request.chat_template_kwargs},
        reasoning_effort=_effort(request),
    )


def _effort(request: CountTokensRequest) -> str | None:
    return (
        "none" if request.thinking and request.thinking.type == "disabled" else request.output_config.effort
    )


def _messages(message: MessageParam, path: str, call_ids: set[str]) -> Iterator[Message]:
    """One for each tool result, and then one for the rest. `call_ids` collects the calls made so far."""
    content: list[str | ImagePart] = []
    thoughts, calls, results = [], [], []
    for index, block in enumerate(message.content):
        block_path = f"{path}.content[{index}]"
        if isinstance(block, (TextBlockParam, ImageBlockParam)):
            content.append(_part(block, block_path))
        elif block.type == "thinking":
            thoughts.append(block.thinking or unpack_reasoning(block.signature))
        elif block.type == "tool_use":
            calls.append(ToolCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False)))
            call_ids.add(block.id)
        elif block.type == "tool_result":
            results.append(_result(block, block_path, call_ids))
    yield from results
    if content or not results:
        yield Message(message.role, content, reasoning="\n\n".join(filter(None, thoughts)), tool_calls=calls)


def _result(result: ToolResultBlockParam, path: str, call_ids: set[str]) -> Message:
    if result.tool_use_id not in call_ids:
        raise RequestError(
            f"{path}.tool_use_id is {result.tool_use_id}, but no tool_use block before it has that id.",
            f"{path}.tool_use_id",
        )
    content = [_part(block, f"{path}.content[{index}]") for index, block in enumerate(result.content)]
    # Chat templates have no flag for it.
    return Message(
        "tool", ["Error:", *content] if result.is_error else content, tool_call_id=result.tool_use_id
    )


def _part(block: ResultBlock, path: str) -> str | ImagePart:
    if block.type == "text":
        return block.text
    if block.type == "tool_reference":
        return f"The tool {block.tool_name} can now be called."
    source = block.source
    url = source.url if source.type == "url" else f"data:{source.media_type};base64,{source.data}"
    return ImagePart(url, f"{path}.source")


def _tools(request: CountTokensRequest) -> list[Tool]:
    """Those that the model may call. One with `defer_loading` stays hidden until the request names it."""
    if request.tool_choice.type == "none":
        return []
    blocks = (block for message in request.messages for block in message.content)
    results = (part for block in blocks if block.type == "tool_result" for part in block.content)
    loaded = {
        request.tool_choice.name,
        *(part.tool_name for part in results if part.type == "tool_reference"),
    }
    return [
        Tool(tool.name, tool.description, tool.input_schema, tool.strict)
        for tool in request.tools
        if not tool.defer_loading or tool.name in loaded
    ]
