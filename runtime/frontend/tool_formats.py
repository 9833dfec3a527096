"""The ways in which models write tool calls, and which of them a checkpoint uses."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

from ..errors import RequestError
from .chat import ChatEncoder


@dataclass(frozen=True)
class ToolFormat:
    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    listed: bool = False
    """One opener, then a JSON array of calls."""
    named: bool = False
    """The name stands bare after the opener, and `[ARGS]` after that."""
    bare: bool = False
    """A reply that is a call may leave out the opener."""
    short_ids: bool = False
    """Templates insist on ids of nine letters and digits."""

    @property
    def markers(self) -> tuple[str, ...]:
        extra = ("[ARGS]", "[CALL_ID]") if self.named else ()
        return tuple(filter(None, (self.opener, self.closer, *extra)))


HERMES = ToolFormat("<tool_call>", "</tool_call>")
MISTRAL_LISTED = ToolFormat("[TOOL_CALLS]", listed=True, short_ids=True)
MISTRAL_NAMED = ToolFormat("[TOOL_CALLS]", named=True, short_ids=True)
LLAMA3 = ToolFormat("<|python_tag|>", arguments_key="parameters", bare=True)

_NAME = "probe_function"
_CALL_ID = "probecall"
_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "Probes.",
        "parameters": {
            "type": "object",
            "properties": {"depth": {"type": "integer", "description": "How far."}},
        },
    },
}
_QUESTION = {"role": "user", "content": "Go."}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": _CALL_ID, "type": "function", "function": {"name": _NAME, "arguments": {"depth": 7391}}}
    ],
}
_RESULT = {"role": "tool", "tool_call_id": _CALL_ID, "name": _NAME, "content": "probe_result"}


@dataclass(frozen=True)
class ToolSupport:
    """What a chat template does with tools, found by rendering a made-up conversation."""

    format: ToolFormat | None
    """None if the template teaches the model a format that we cannot read."""
    lists_tools: bool
    writes_calls: bool
    writes_results: bool

    @classmethod
    def of(cls, chat: ChatEncoder) -> ToolSupport:
        def render(*messages: Any) -> str:
            try:
                return chat.render({"messages": messages, "tools": [_TOOL], "add_generation_prompt": False})
            except RequestError:
                return ""

        lists_tools = _NAME in render(_QUESTION)
        with_call = render(_QUESTION, _CALL)
        writes_calls = "7391" in with_call
        call = _CALL if writes_calls else {"role": "assistant", "content": "Going."}
        writes_results = "probe_result" in render(_QUESTION, call, _RESULT)
        if writes_calls:
            found = _format_of_call(with_call)
        else:
            found = _format_named_in(chat.source or "") if lists_tools else HERMES
        return cls(found, lists_tools, writes_calls, writes_results)


def _format_of_call(rendered: str) -> ToolFormat | None:
    patterns = (
        (MISTRAL_NAMED, rf"\[TOOL_CALLS\]\s*{_NAME}"),
        (MISTRAL_LISTED, r"\[TOOL_CALLS\]\s*\["),
        (HERMES, r"<tool_call>\s*\{[^<]*7391"),
        (LLAMA3, r'"parameters":\s*\{"depth":\s*7391'),
    )
    return next((found for found, pattern in patterns if re.search(pattern, rendered)), None)


def _format_named_in(template: str) -> ToolFormat | None:
    if "[ARGS]" in template:
        return MISTRAL_NAMED
    return next((found for found in (HERMES, MISTRAL_LISTED, LLAMA3) if found.opener in template), None)


def written_call(tool_format: ToolFormat, name: str, arguments: Any) -> str:
    """A call as the model would have written it."""
    if tool_format.named:
        return f"{tool_format.opener}{name}[ARGS]{json.dumps(arguments, ensure_ascii=False)}"
    call = json.dumps({"name": name, tool_format.arguments_key: arguments}, ensure_ascii=False)
    if tool_format.listed:
        return f"{tool_format.opener}[{call}]"
    return call if tool_format.bare else f"{tool_format.opener}\n{call}\n{tool_format.closer}"
