"""Finds out what a chat template does with tools, by rendering a made-up conversation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...errors import RequestError
from ..chat import ChatEncoder
from .base import PROBE_NAME, PROBE_VALUE, ToolFormat
from .hermes import Hermes
from .llama3 import Llama3
from .mistral import MistralListed, MistralNamed

FORMATS: tuple[ToolFormat, ...] = (MistralNamed(), MistralListed(), Hermes(), Llama3())
"""The first that matches is used. Llama 3 has no marker to look for, so it comes last."""

_DEFAULT_FORMAT = Hermes()

_CALL_ID = "probecall"
_TOOL = {
    "type": "function",
    "function": {
        "name": PROBE_NAME,
        "description": "Probes.",
        "parameters": {
            "type": "object",
            "properties": {"depth": {"type": "integer", "description": "How far."}},
        },
    },
}
_QUESTION = {"role": "user", "content": "Go."}
_FUNCTION = {"name": PROBE_NAME, "arguments": {"depth": PROBE_VALUE}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "tool_call_id": _CALL_ID, "name": PROBE_NAME, "content": "probe_result"}


@dataclass(frozen=True)
class ToolSupport:
    format: ToolFormat
    can_parse: bool
    """False if the template teaches a format that we lack. A grammar can still force calls in `format`."""
    lists_tools: bool
    writes_calls: bool
    writes_results: bool


def detect_tool_support(chat: ChatEncoder) -> ToolSupport:
    def render(*messages: Any) -> str:
        try:
            return chat.render({"messages": messages, "tools": [_TOOL], "add_generation_prompt": False})
        except RequestError:
            return ""

    lists_tools = PROBE_NAME in render(_QUESTION)
    with_call = render(_QUESTION, _CALL)
    writes_calls = str(PROBE_VALUE) in with_call
    call = _CALL if writes_calls else {"role": "assistant", "content": "Going."}
    writes_results = "probe_result" in render(_QUESTION, call, _RESULT)

    if writes_calls:
        found = next((each for each in FORMATS if each.detect(with_call)), None)
    elif lists_tools:
        found = next((each for each in FORMATS if each.is_mentioned_in(chat.source or "")), None)
    else:
        found = _DEFAULT_FORMAT  # the template knows no tools, so our own instructions teach the format
    return ToolSupport(found or _DEFAULT_FORMAT, found is not None, lists_tools, writes_calls, writes_results)
