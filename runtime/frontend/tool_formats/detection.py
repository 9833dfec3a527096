"""Finds out what a chat template does with tools, by rendering a made-up conversation."""

from __future__ import annotations

import json
import logging
import os.path
import re
from dataclasses import dataclass
from typing import Any

from ...errors import EngineboxError, RequestError
from ..chat import ChatEncoder
from ..deltas import group_parts
from ..markup import HARMONY_ANALYSIS, TOOL_CALL_PARSERS
from ..reply_parser import Expectation
from .base import ToolFormat
from .gemma import Gemma
from .glm import Glm
from .granite import Granite
from .harmony import Harmony
from .hermes import Hermes
from .llama3 import Llama3
from .mistral import MistralListed, MistralNamed
from .qwen_xml import QwenXml

logger = logging.getLogger(__name__)

FORMATS: tuple[ToolFormat, ...] = (
    MistralNamed(),
    MistralListed(),
    Hermes(),
    QwenXml(),
    Glm(),
    Gemma(),
    Granite(),
    Harmony(),
    Llama3(),
)
"""The first that matches is used. Llama 3 has no marker to look for, so it comes last."""

PROBE_NAME = "probe_function"
PROBE_VALUE = 7391
_CALL_ID = "probecall"
_PARAMETERS = {
    "type": "object",
    "properties": {
        "depth": {"type": "integer", "description": "How far."},
        "label": {"type": "string", "description": "What for."},
    },
}
_TOOL = {
    "type": "function",
    "function": {"name": PROBE_NAME, "description": "Probes.", "parameters": _PARAMETERS},
}
_RULE = {"role": "developer", "content": "probe_rule"}
_QUESTION = {"role": "user", "content": "Go."}
# The label shows a template that quotes or escapes strings where its look-alike does not.
_FUNCTION = {"name": PROBE_NAME, "arguments": {"depth": PROBE_VALUE, "label": 'a "b" & c'}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _FUNCTION}],
}
_ANSWER = {"role": "assistant", "content": "Going."}
_RESULT = {"role": "tool", "tool_call_id": _CALL_ID, "name": PROBE_NAME, "content": "probe_result"}


@dataclass(frozen=True)
class ToolSupport:
    format: ToolFormat
    can_parse: bool
    """False if the template teaches a format that we lack. A grammar can still force calls in `format`."""
    lists_tools: bool
    writes_calls: bool
    writes_results: bool
    knows_developer: bool
    """Whether the template has a use for the role "developer"."""


def check_parser(parser: str | None, chat: ChatEncoder) -> None:
    if parser and (TOOL_CALL_PARSERS[parser] == Harmony.name) != (chat.reasoning_markers == HARMONY_ANALYSIS):
        raise EngineboxError(
            f"--tool-call-parser {parser} cannot read this model's replies: openai is for Harmony templates, "
            "and they take no other. Drop the flag."
        )


def detect_tool_support(chat: ChatEncoder, parser: str | None = None) -> ToolSupport:
    """A `parser` decides the format, whatever the template writes."""

    def render(*messages: Any) -> str:
        try:
            return chat.render({"messages": list(messages), "tools": [_TOOL], "add_generation_prompt": False})
        except RequestError:
            return ""

    lists_tools = PROBE_NAME in render(_QUESTION)
    with_call = render(_QUESTION, _CALL)
    if lists_tools and str(PROBE_VALUE) not in with_call:
        with_call = render(_QUESTION, _CALL, _RESULT)  # some templates refuse a call that has no result
    writes_calls = str(PROBE_VALUE) in with_call
    writes_results = "probe_result" in render(_QUESTION, _CALL if writes_calls else _ANSWER, _RESULT)

    # Harmony frames every reply, so no other format can stand in for it, nor it for another.
    is_harmony = chat.reasoning_markers == HARMONY_ANALYSIS
    default = Harmony() if is_harmony else Hermes()
    formats = [each for each in FORMATS if isinstance(each, Harmony) == is_harmony]
    if writes_calls:
        before_answer = render(_QUESTION, _ANSWER).partition(_ANSWER["content"])[0]
        reply_start = len(os.path.commonprefix([before_answer, with_call]))  # noqa: RUF071
        found = next((each for each in formats if _parses_probe(each, with_call, reply_start)), None)
    elif lists_tools and not is_harmony:
        found = next((each for each in formats if each.is_mentioned_in(chat.source or "")), None)
    else:
        found = default  # the template knows no tools, so our own instructions teach the format
    if parser and not (found and found.name == TOOL_CALL_PARSERS[parser]):
        if found and (writes_calls or lists_tools):
            logger.warning(
                "The chat template has tool calls in the %s format, which --tool-call-parser %s will miss. "
                "Drop the flag.",
                found.name,
                parser,
            )
        found = _named_format(parser, chat)
    is_named = re.search(r"""["']developer["']""", chat.source or "")
    knows_developer = bool(is_named) and "probe_rule" in render(_RULE, _QUESTION)
    return ToolSupport(
        found or default,
        found is not None,
        lists_tools,
        writes_calls,
        writes_results,
        knows_developer,
    )


def _named_format(parser: str, chat: ChatEncoder) -> ToolFormat:
    """Mistral's two formats share a name. The vocabulary shows which of them the model knows."""
    named = [each for each in FORMATS if each.name == TOOL_CALL_PARSERS[parser]]
    return max(reversed(named), key=lambda each: _marker_tokens(each, chat))


def _marker_tokens(tool_format: ToolFormat, chat: ChatEncoder) -> int:
    return sum(chat.tokenizer.single_token_id(marker) is not None for marker in tool_format.markers)


def _parses_probe(tool_format: ToolFormat, rendered: str, reply_start: int) -> bool:
    """Whether the format's parser gets the probe call back from what the template wrote."""
    # The opener may begin like whatever the template writes before an answer, and so before `reply_start`.
    opener_start = rendered.rfind(tool_format.opener, 0, rendered.rindex(str(PROBE_VALUE)))
    opens_reply = opener_start >= 0 and opener_start + len(tool_format.opener) > reply_start
    reply = rendered[opener_start if opens_reply else reply_start :]
    parser = tool_format.parser(Expectation(tool_names={PROBE_NAME}, parameters={PROBE_NAME: _PARAMETERS}))
    if not opens_reply and tool_format.other_openers:
        return (
            False  # those are slips that its models make, and a template that writes one means another format
        )
    _, _, calls = group_parts(parser.feed(reply, is_last=True))
    try:
        return (
            bool(calls) and {"name": calls[0].name, "arguments": json.loads(calls[0].arguments)} == _FUNCTION
        )
    except ValueError:
        return False
