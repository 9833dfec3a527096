"""What coding agents send, and the conversation that the frontend gets for it."""

import pytest

from enginebox.runtime.frontend.request import ToolCall, ToolChoice
from enginebox.server.anthropic import translate as anthropic
from enginebox.server.anthropic.schemas import MessagesRequest
from enginebox.server.responses import ids
from enginebox.server.responses import translate as responses
from enginebox.server.responses.history import gather
from enginebox.server.responses.schemas import ResponsesRequest
from enginebox.server.turns import pack_reasoning

IMAGE = "data:image/png;base64,AA=="
CACHED = {"cache_control": {"type": "ephemeral"}}
HI = {"role": "user", "content": "Hi"}


def from_messages(**body):
    return anthropic.chat_request(MessagesRequest(**{"max_tokens": 32000, "messages": [HI], **body}))


def from_responses(**body):
    request = ResponsesRequest(**body)
    return responses.chat_request(request, gather(request, ids.new_response_id(), store=None))


def turns(request):
    return [
        (message.role, [getattr(part, "source", part) for part in message.content])
        for message in request.conversation.messages
    ]


def tool_names(request):
    return [tool.name for tool in request.conversation.tools]


def test_a_session_of_claude_code():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    loaded = {"type": "tool_reference", "tool_name": "Edit"}
    request = from_messages(
        system=[
            {"type": "text", "text": "x-anthropic-billing-header: cch=1f;"},
            {"type": "text", "text": "Write code.", **CACHED},
        ],
        messages=[
            HI,
            {"role": "system", "content": [{"type": "text", "text": "It is Monday.", **CACHED}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "", "signature": pack_reasoning("Hm")},
                    {"type": "thinking", "thinking": "", "signature": "another maker's"},
                    *({"type": "tool_use", "id": name, "name": "Read", "input": {"é": 1}} for name in "ab"),
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "a", "content": [image, loaded]},
                    {"type": "tool_result", "tool_use_id": "b", "content": "No file", "is_error": True},
                    {"type": "text", "text": "Go on"},
                ],
            },
        ],
        tools=[
            {"name": name, "input_schema": {}, "defer_loading": name != "Read"}
            for name in ("Read", "Edit", "Cron")
        ],
        metadata={"user_id": "someone"},
        thinking={"type": "adaptive", "display": "omitted"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    assert turns(request) == [
        ("system", ["Write code."]),
        ("user", ["Hi\n\nIt is Monday."]),
        ("assistant", []),
        ("tool", ["The tool Edit can now be called."]),
        ("tool", ["Error:", "No file"]),
        ("user", [IMAGE, "Go on"]),
    ]
    assistant = request.conversation.messages[2]
    assert (assistant.reasoning, assistant.tool_calls[1]) == ("Hm", ToolCall("b", "Read", '{"é": 1}'))
    assert tool_names(request) == ["Read", "Edit"]
    assert request.conversation.reasoning_effort == "high"


def test_a_session_of_codex():
    def said(role, text, kind="input_text"):
        return {
            "type": "message",
            "id": f"msg_{text}",
            "role": role,
            "content": [{"type": kind, "text": text}],
        }

    look = {"type": "function", "name": "look", "description": "Looks.", "strict": False, "parameters": {}}
    request = from_responses(
        instructions="Write code.",
        input=[
            *(said("developer", "Ask first."), said("user", "In /src"), said("user", "Hi")),
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": pack_reasoning("Hm")},
            said("assistant", "One moment.", "output_text"),
            {
                "type": "function_call",
                "call_id": "a",
                "namespace": "files",
                "name": "look",
                "arguments": "{}",
            },
            {
                "type": "function_call_output",
                "call_id": "a",
                "output": [{"type": "input_image", "image_url": IMAGE}],
            },
        ],
        tools=[look, {"type": "namespace", "name": "files", "description": "For files.", "tools": [look]}],
        reasoning={"summary": "auto", "effort": "low"},
        store=False,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="a thread",
        client_metadata={"turn_id": "1"},
    )
    assert turns(request) == [
        ("system", ["Write code.\n\nAsk first."]),
        ("user", ["In /src\n\nHi"]),
        ("assistant", ["One moment."]),
        ("tool", []),
        ("user", [IMAGE]),
    ]
    assistant = request.conversation.messages[2]
    assert (assistant.reasoning, assistant.tool_calls) == ("Hm", [ToolCall("a", "files__look", "{}")])
    assert tool_names(request) == ["look", "files__look"]
    assert request.conversation.tools[1].description == "For files.\nLooks."
    assert request.conversation.reasoning_effort == "low"


def test_allowed_tools_are_named_in_the_choice():
    tools = [{"type": "function", "name": name} for name in "abc"]
    choice = {"type": "allowed_tools", "mode": "required", "tools": tools[1:]}
    request = from_responses(input="Hi", tools=tools, tool_choice=choice, parallel_tool_calls=False)
    assert request.tool_choice == ToolChoice("required", None, False, allowed={"b", "c"})


@pytest.mark.parametrize(("start", "count"), [("Well,", 2), ("", 1), ([], 1)])
def test_an_assistants_last_message_is_continued_if_it_has_text(start, count):
    conversation = from_messages(messages=[HI, {"role": "assistant", "content": start}]).conversation
    assert (len(conversation.messages), conversation.continue_final_message) == (count, bool(start))


@pytest.mark.parametrize(
    ("thinking", "variables", "effort"),
    [
        (None, {}, None),
        ({"type": "enabled", "budget_tokens": 1024}, {"enable_thinking": True}, None),
        ({"type": "disabled"}, {"enable_thinking": False}, "none"),
    ],
)
def test_thinking_switches_the_template(thinking, variables, effort):
    conversation = from_messages(thinking=thinking).conversation
    assert (conversation.chat_template_kwargs, conversation.reasoning_effort) == (variables, effort)
