"""Turns a request's messages and tools into what a chat template takes."""

from __future__ import annotations

import hashlib
import json
import re
from collections import deque
from typing import Any, Sequence

from ..runtime.frontend.chat import PICTURE, text_part, with_text_after
from ..runtime.frontend.tool_formats import HERMES, ToolSupport, written_call
from .openai.chat_schemas import ChatMessage, Tool, ToolCall
from .openai.replies import Json

_TOOL_INSTRUCTIONS = "You can call these functions:\n{tools}\n\nTo call one, reply with:\n{example}"


def for_template(
    messages: Sequence[ChatMessage], tools: Sequence[Tool], support: ToolSupport
) -> tuple[list[Json], list[Json] | None]:
    """What a template has no place for is written into the messages' text, so that the model still sees it."""
    short_ids = bool(support.format and support.format.short_ids)
    turns = [_turn(message, short_ids) for message in messages]
    _name_results(turns)
    if support.format and support.format.bare:
        turns = _one_call_a_turn(turns)
    if not support.writes_calls:
        _inline_calls(turns, support)
    if not support.writes_results:
        turns = _results_as_user(turns)
    listed = [tool.as_sent() for tool in tools]
    if not listed or support.lists_tools:
        return turns, listed or None

    instructions = _TOOL_INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in listed),
        example=written_call(support.format or HERMES, "function_name", {"argument": "value"}),
    )
    # Not as a new system message: some templates refuse one, and others would drop their default.
    first = turns[0]
    if first["role"] == "system":
        first["content"] = with_text_after(first["content"], "\n\n", instructions)
    else:
        first["content"] = _joined(instructions, "\n\n", first["content"])
    return turns, None


def _joined(text: str, separator: str, parts: list[Json]) -> list[Json]:
    if parts and parts[0] != PICTURE:
        return [text_part(text + separator + parts[0]["text"]), *parts[1:]]
    return [text_part(text), *parts]


def _turn(message: ChatMessage, short_ids: bool) -> Json:
    # "developer" is OpenAI's newer name for the system, which templates do not know.
    role = {"developer": "system", "function": "tool"}.get(message.role, message.role)
    parts = [
        PICTURE if part.image_url else text_part(part.text or part.refusal or "") for part in message.content
    ]
    turn: Json = {
        "role": role,
        "content": [*parts, text_part(message.refusal)] if message.refusal else parts,
    }
    if message.name is not None:
        turn["name"] = message.name
    if message.reasoning_content or message.reasoning:
        turn["reasoning_content"] = message.reasoning_content or message.reasoning
    if message.tool_call_id is not None:
        turn["tool_call_id"] = _call_id(message.tool_call_id, short_ids)
    if message.tool_calls:
        turn["tool_calls"] = [_call(call, short_ids) for call in message.tool_calls]
    return turn


def _call(call: ToolCall, short_ids: bool) -> Json:
    function = {"name": call.function.name, "arguments": _parsed(call.function.arguments)}
    return {"id": _call_id(call.id, short_ids), "type": "function", "function": function}


def _parsed(arguments: str) -> Any:
    """Templates want an object. A model may have written something else, which then goes back as it came."""
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments


def _call_id(given: str, short: bool) -> str:
    if short and not re.fullmatch(r"[A-Za-z0-9]{9}", given):
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]
    return given


def _name_results(turns: list[Json]) -> None:
    """OpenAI's results name their call, while some templates want its function."""
    names = {call["id"]: call["function"]["name"] for turn in turns for call in turn.get("tool_calls", ())}
    for turn in turns:
        if turn.get("tool_call_id") in names:
            turn.setdefault("name", names[turn["tool_call_id"]])


def _one_call_a_turn(turns: list[Json]) -> list[Json]:
    """Llama's models may make several calls at once, but its templates refuse a turn that has them."""
    unread = deque(turns)
    split = []
    while unread:
        turn = unread.popleft()
        calls = turn.get("tool_calls", ())
        if len(calls) < 2:
            split.append(turn)
            continue
        results: dict[str | None, list[Json]] = {}
        while unread and unread[0]["role"] == "tool":
            results.setdefault(unread[0].get("tool_call_id"), []).append(unread.popleft())
        for index, call in enumerate(calls):
            split.append({**turn, "tool_calls": [call], "content": [] if index else turn["content"]})
            split += results.pop(call["id"], [])
        split += [result for others in results.values() for result in others]
    return split


def _inline_calls(turns: list[Json], support: ToolSupport) -> None:
    for turn in turns:
        for call in turn.pop("tool_calls", ()):
            written = written_call(support.format or HERMES, **call["function"])
            turn["content"] = with_text_after(turn["content"], "\n", written)


def _results_as_user(turns: list[Json]) -> list[Json]:
    """A run of results, with a user's turn after it, becomes one turn: such templates want roles to alternate."""
    merged: list[Json] = []
    results: list[str] = []
    for turn in [*turns, None]:
        if turn and turn["role"] == "tool":
            text = "\n".join(part["text"] for part in turn["content"])
            results.append(f"<tool_response>\n{text}\n</tool_response>")
            continue
        if results and turn and turn["role"] == "user":
            turn["content"] = _joined("\n".join(results), "\n", turn["content"])
        elif results:
            merged.append({"role": "user", "content": [text_part("\n".join(results))]})
        results = []
        merged += [turn] if turn else []
    return merged
