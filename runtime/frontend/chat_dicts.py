"""Reads messages and tools from the dictionaries that transformers, vLLM and Chat Completions all use."""

from __future__ import annotations

import json
import re
from typing import Any, Iterable, Mapping

from ..errors import RequestError
from ..grammar.json_schema import without_nulls
from .request import ContentPart, ImagePart, Message, ThoughtPart, Tool, ToolCall, ToolChoice

TOOL_NAME_PATTERN = r"^[A-Za-z0-9_.-]{1,128}$"

_MESSAGE_KEYS = frozenset(
    ("role", "content", "name", "refusal", "reasoning_content", "tool_calls", "tool_call_id")
)


def read_messages(messages: Iterable[Any]) -> list[Message]:
    return [_message(_Fields(message, f"messages[{index}]")) for index, message in enumerate(messages)]


def read_tools(tools: Iterable[Any]) -> list[Tool]:
    return [_tool(_Fields(tool, f"tools[{index}]")) for index, tool in enumerate(tools)]


def read_tool_choice(choice: Any, parallel: bool) -> ToolChoice:
    if isinstance(choice, Mapping):
        fields = _Fields(choice, "tool_choice")
        if fields.text("type") == "allowed_tools":
            return _among_allowed_tools(fields.nested("allowed_tools"), parallel)
        return ToolChoice("required", fields.nested("function").required_text("name"), parallel)
    if choice not in ("auto", "required", "none"):
        raise _invalid("tool_choice", 'must be "auto", "required", "none" or a dict that names a function')
    return ToolChoice(choice, None, parallel)


class _Fields:
    """A dictionary that knows its path in the request, so that errors can name it. None counts as absent."""

    def __init__(self, value: Any, path: str) -> None:
        if not isinstance(value, Mapping):
            raise _invalid(path, f"must be a dict, not {type(value).__name__}")
        self.path = path
        self.given = {key: item for key, item in value.items() if item is not None}

    def text(self, key: str) -> str | None:
        value = self.given.get(key)
        if value is not None and not isinstance(value, str):
            raise self.invalid(key, f"must be a string, not {type(value).__name__}")
        return value

    def required_text(self, key: str) -> str:
        value = self.text(key)
        if value is None:
            raise self.invalid(key, "is required")
        return value

    def nested(self, key: str) -> _Fields:
        if key not in self.given:
            raise self.invalid(key, "is required")
        return _Fields(self.given[key], f"{self.path}.{key}")

    def entries(self, key: str) -> list[tuple[Any, str]]:
        """The items of a list, each with its path."""
        items = self.given.get(key, ())
        if not isinstance(items, (list, tuple)):
            raise self.invalid(key, f"must be a list, not {type(items).__name__}")
        return [(item, f"{self.path}.{key}[{index}]") for index, item in enumerate(items)]

    def invalid(self, key: str, problem: str) -> RequestError:
        return _invalid(f"{self.path}.{key}", problem)


def _invalid(path: str, problem: str) -> RequestError:
    return RequestError(f"{path} {problem}.", path)


def _among_allowed_tools(allowed: _Fields, parallel: bool) -> ToolChoice:
    mode: Any = allowed.required_text("mode")
    if mode not in ("auto", "required"):
        raise allowed.invalid("mode", 'must be "auto" or "required"')
    tools = (_Fields(tool, path) for tool, path in allowed.entries("tools"))
    return ToolChoice(mode, None, parallel, {tool.nested("function").required_text("name") for tool in tools})


def _message(message: _Fields) -> Message:
    role, content = message.required_text("role"), _content(message)
    reasoning = message.text("reasoning_content") or message.text("reasoning")
    thoughts = [part for part in content if isinstance(part, ThoughtPart)]
    if thoughts and role not in ("system", "developer", "assistant"):
        raise _invalid(thoughts[0].field, "is a thought, which only a system or assistant message can hold")
    if thoughts and role == "assistant":
        if reasoning:
            raise _invalid(
                thoughts[0].field, "is a thought, but the message has reasoning too. Leave one out"
            )
        reasoning = "\n\n".join(thought.text for thought in thoughts)
        content = [part for part in content if not isinstance(part, ThoughtPart)]
    if refusal := message.text("refusal"):
        content.append(refusal)
    return Message(
        role=role,
        content=content,
        name=message.text("name"),
        reasoning=reasoning,
        tool_calls=[_tool_call(call, path) for call, path in message.entries("tool_calls")],
        tool_call_id=message.text("tool_call_id"),
        template_fields={key: value for key, value in message.given.items() if key not in _MESSAGE_KEYS},
    )


def _content(message: _Fields) -> list[ContentPart]:
    content = message.given.get("content", ())
    if isinstance(content, str):
        return [content]
    if not isinstance(content, (list, tuple)):
        raise message.invalid("content", f"must be a string or a list of parts, not {type(content).__name__}")
    return [_part(_Fields(part, path)) for part, path in message.entries("content")]


def _part(part: _Fields) -> ContentPart:
    kind = part.required_text("type")
    if kind in ("text", "refusal"):
        return part.required_text(kind)
    if kind == "thinking":
        if part.given.get("closed", True) is not True:
            raise part.invalid(
                "closed", "must be true. To continue a thought, send it as text after its marker"
            )
        return ThoughtPart(part.required_text(kind), part.path)
    if kind == "image_url":
        return _image_at_url(part)
    if kind == "image_pil":
        from PIL import Image  # a caller who has such an image has loaded Pillow already

        image = part.given.get(kind)
        if not isinstance(image, Image.Image):
            raise part.invalid(kind, f"must be a PIL image, not {type(image).__name__}")
        return ImagePart(image, f"{part.path}.{kind}")
    raise part.invalid("type", f"is {kind!r}, but must be text, thinking, image_url or image_pil")


def _image_at_url(part: _Fields) -> ImagePart:
    if isinstance(part.given.get("image_url"), str):
        return ImagePart(part.given["image_url"], f"{part.path}.image_url")
    image = part.nested("image_url")
    detail = image.text("detail")
    if detail not in (None, "auto", "low", "high"):
        raise image.invalid("detail", f"is {detail!r}, but must be auto, low or high")
    return ImagePart(image.required_text("url"), image.path, low_detail=detail == "low")


def _tool_call(given: Any, path: str) -> ToolCall:
    if isinstance(given, ToolCall):
        return given
    call = _Fields(given, path)
    # transformers also lets a call stand without the wrapper and the id, and takes its arguments as a dict.
    function = call.nested("function") if "function" in call.given else call
    arguments = function.given.get("arguments", "")
    if not isinstance(arguments, str):
        try:
            arguments = json.dumps(arguments)
        except (TypeError, ValueError) as error:
            raise function.invalid("arguments", f"is not JSON ({error})") from None
    return ToolCall(call.text("id") or "", function.required_text("name"), arguments)


def _tool(tool: _Fields) -> Tool:
    if tool.text("type") != "function":
        raise tool.invalid("type", 'must be "function"')
    function = tool.nested("function")
    name = function.required_text("name")
    if not re.fullmatch(TOOL_NAME_PATTERN, name):
        raise function.invalid("name", "must be 1 to 128 letters, digits, underscores, dots or hyphens")
    if "parameters" in function.given:
        if function.nested("parameters").given.get("type", "object") != "object":
            raise function.invalid("parameters", "must be the schema of an object")
        function.given["parameters"] = without_nulls(function.given["parameters"])
    return Tool(
        name,
        function.text("description"),
        function.given.get("parameters"),
        strict=bool(function.given.get("strict")),
        definition={**tool.given, "function": function.given},
    )
