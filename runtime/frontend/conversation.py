"""Turns messages and tools into the variables that a chat template takes."""

from __future__ import annotations

import json
from typing import Any, Mapping, Sequence

from .chat import IMAGE, text_part, thinking_part, with_text_after
from .request import ContentPart, ImagePart, Message, Tool, ToolCall
from .tool_formats.base import ToolFormat, Turn
from .tool_formats.detection import ToolSupport
from .tool_formats.history import text_of

# Roles that chat templates know by other names.
_TEMPLATE_ROLES = {"developer": "system", "function": "tool"}
_TOOL_INSTRUCTIONS = "You can call these functions:\n{tools}\n\nTo call one, reply with:\n{example}"


def for_template(
    messages: Sequence[Message], tools: Sequence[Tool], support: ToolSupport
) -> tuple[list[Turn], list[Mapping[str, Any]]]:
    """The template's `messages` and `tools`.

    Tools, calls and results that the template would drop go into the messages' text, so that the model sees them.
    """
    turns = [_turn(message, support) for message in messages]
    _name_results(turns)
    turns = support.format.adapt_history(turns)
    if not support.writes_calls:
        _inline_calls(turns, support.format)
    if not support.writes_results:
        turns = _results_as_user(turns)
    definitions = [_definition(tool) for tool in tools]
    if definitions and not support.lists_tools:
        _inline_tools(turns[0], definitions, support.format)
        definitions = []
    for turn in turns:
        if not turn["content"]:
            del turn["content"]  # as transformers does with a null. A template that needs it gets it empty.
    return turns, definitions


def _turn(message: Message, support: ToolSupport) -> Turn:
    content = list(map(_part, message.content))
    is_known = message.role == "developer" and support.knows_developer
    role = message.role if is_known else _TEMPLATE_ROLES.get(message.role, message.role)
    turn: Turn = {"role": role, "content": content, **message.template_fields}
    if message.name is not None:
        turn["name"] = message.name
    if message.reasoning:
        turn["reasoning_content"] = message.reasoning
    if message.tool_call_id is not None:
        turn["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        turn["tool_calls"] = [_call(call) for call in message.tool_calls]
    return turn


def _part(part: ContentPart) -> dict[str, Any]:
    if isinstance(part, str):
        return text_part(part)
    return IMAGE if isinstance(part, ImagePart) else thinking_part(part.text)


def _call(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = json.loads(call.arguments or "{}")  # templates expect an object
    except (ValueError, RecursionError):
        arguments = call.arguments  # the model wrote something else, and sees it again as it was
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _definition(tool: Tool) -> Mapping[str, Any]:
    if tool.definition is not None:
        return tool.definition
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given}


def _name_results(turns: list[Turn]) -> None:
    """A result refers to its call by id, but some templates want the tool's name."""
    names = {call["id"]: call["function"]["name"] for turn in turns for call in turn.get("tool_calls", ())}
    for turn in turns:
        if turn.get("tool_call_id") in names:
            turn.setdefault("name", names[turn["tool_call_id"]])


def _inline_tools(first: Turn, definitions: list[Mapping[str, Any]], tool_format: ToolFormat) -> None:
    """A new system message would not do: some templates refuse one, and others would drop their default."""
    instructions = _TOOL_INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in definitions),
        example=tool_format.write_call("function_name", {"argument": "value"}),
    )
    if first["role"] in ("system", "developer"):
        first["content"] = with_text_after(first["content"], "\n\n", instructions)
    else:
        first["content"] = _with_text_before(instructions, "\n\n", first["content"])


def _inline_calls(turns: list[Turn], tool_format: ToolFormat) -> None:
    for turn in turns:
        if calls := turn.pop("tool_calls", ()):
            written = tool_format.write_calls([call["function"] for call in calls])
            turn["content"] = with_text_after(turn["content"], "\n", written)


def _results_as_user(turns: list[Turn]) -> list[Turn]:
    """Consecutive results, and a user's turn after them, become one turn, since roles may have to alternate."""
    merged: list[Turn] = []
    results: list[str] = []
    for turn in [*turns, None]:
        if turn and turn["role"] == "tool":
            results.append(f"<tool_response>\n{text_of(turn)}\n</tool_response>")
            continue
        if results and turn and turn["role"] == "user":
            turn["content"] = _with_text_before("\n".join(results), "\n", turn["content"])
        elif results:
            merged.append({"role": "user", "content": [text_part("\n".join(results))]})
        results = []
        merged += [turn] if turn else []
    return merged


def _with_text_before(text: str, separator: str, parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if parts and parts[0] != IMAGE:
        return [text_part(text + separator + parts[0]["text"]), *parts[1:]]
    return [text_part(text), *parts]
