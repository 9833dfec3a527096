"""Translates a request and its history into the frontend's request."""

from __future__ import annotations

from typing import Iterator

from ...runtime.errors import RequestError
from ...runtime.frontend.request import (
    ChatRequest,
    Conversation,
    ImagePart,
    JsonSchema,
    Message,
    Tool,
    ToolCall,
    ToolChoice,
)
from ..openai.chat_schemas import MAX_TOOLS
from ..openai.translate import sampling_params
from ..turns import in_turns, unpack_reasoning
from .history import History
from .items import Part, ReasoningItem
from .schemas import FunctionTool, NamespaceTool, ResponsesRequest

FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_schema": "text.format",
    "reasoning_effort": "reasoning.effort",
}
"""The frontend's field names that this protocol spells differently."""


def chat_request(request: ResponsesRequest, history: History) -> ChatRequest:
    instructions = [Message("system", [request.instructions])] if request.instructions else []
    tools, choice = _tools_and_choice(request)
    conversation = Conversation(
        in_turns([*instructions, *_messages(history)]),
        tools,
        chat_template_kwargs=request.chat_template_kwargs,
        reasoning_effort=request.reasoning.effort,
    )
    wanted = request.text.format
    return ChatRequest(
        conversation,
        sampling_params(request),
        choice,
        _response_schema(request),
        request.max_output_tokens,
        strict_schema=wanted.type == "json_schema" and wanted.strict,
    )


def functions_by_name(request: ResponsesRequest) -> Iterator[tuple[str, FunctionTool, NamespaceTool | None]]:
    """Each function, with the name by which the model knows it, and its namespace."""
    for tool in request.tools:
        if isinstance(tool, NamespaceTool):
            yield from ((_flat_name(tool.name, function.name), function, tool) for function in tool.tools)
        else:
            yield tool.name, tool, None


def _flat_name(namespace: str | None, name: str) -> str:
    """Chat templates know no namespaces."""
    return f"{namespace}__{name}" if namespace else name


def _tools_and_choice(request: ResponsesRequest) -> tuple[list[Tool], ToolChoice]:
    functions = list(functions_by_name(request))
    if len(functions) > MAX_TOOLS:
        raise RequestError(f"tools has {len(functions)} functions, and the limit is {MAX_TOOLS}.", "tools")
    tools = [
        Tool(name, _description(function, namespace), function.parameters, function.strict)
        for name, function, namespace in functions
    ]
    choice, parallel = request.tool_choice, request.parallel_tool_calls
    if isinstance(choice, str):
        return tools, ToolChoice(choice, None, parallel)
    if choice.type == "function":
        return tools, ToolChoice("required", choice.name, parallel)
    return tools, ToolChoice(choice.mode, None, parallel, allowed={each.name for each in choice.tools})


def _description(function: FunctionTool, namespace: NamespaceTool | None) -> str | None:
    if not (namespace and namespace.description):
        return function.description
    return f"{namespace.description}\n{function.description or ''}".rstrip()


def _messages(history: History) -> Iterator[Message]:
    """One for each item. `in_turns` then joins those that make up one turn of the assistant."""
    call_ids = set()
    for item, path in history.read():
        if item.type == "message":
            yield Message(item.role, _content(item.content, f"{path}.content"))
        elif item.type == "reasoning":
            if reasoning := _reasoning(item):
                yield Message("assistant", reasoning=reasoning)
        elif item.type == "function_call":
            call_ids.add(item.call_id)
            call = ToolCall(item.call_id, _flat_name(item.namespace, item.name), item.arguments)
            yield Message("assistant", tool_calls=[call])
        elif item.call_id in call_ids:
            yield Message("tool", _content(item.output, f"{path}.output"), tool_call_id=item.call_id)
        else:
            raise RequestError(
                f"No tool call found for function call output with call_id {item.call_id}.", "input"
            )


def _content(parts: list[Part], path: str) -> list[str | ImagePart]:
    content: list[str | ImagePart] = []
    for index, part in enumerate(parts):
        if part.type == "input_image":
            content.append(ImagePart(part.image_url, f"{path}[{index}].image_url", part.detail == "low"))
        else:
            content.append(part.refusal if part.type == "refusal" else part.text)
    return content


def _reasoning(item: ReasoningItem) -> str:
    """Clients differ in which of the three fields they send back."""
    content, summary = ("\n\n".join(part.text for part in parts) for parts in (item.content, item.summary))
    return content or unpack_reasoning(item.encrypted_content or "") or summary


def _response_schema(request: ResponsesRequest) -> JsonSchema | None:
    wanted = request.text.format
    if wanted.type == "json_schema":
        return wanted.json_schema
    return {"type": "object"} if wanted.type == "json_object" else None
