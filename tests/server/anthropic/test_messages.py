"""/v1/messages on a running server, through Anthropic's client where that can show it."""

import json

import anthropic
import pytest

from enginebox.server.turns import unpack_reasoning

from support.agents import KEY, THOUGHT_TEXT_AND_CALLS, named_events_of, saying, without_repeats
from support.command import wait_for
from support.faults import BREAKS_DETOKENISING

ROUTE = "/v1/messages"
HI = [{"role": "user", "content": "The tide"}]
CLOCK = {"name": "clock", "input_schema": {"type": "object"}}


@pytest.fixture(scope="module")
def server(agent_server):
    return agent_server


@pytest.fixture(scope="module")
def messages(server):
    """It checks each reply and event against the types that Anthropic publishes."""
    options = {"max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, **options) as client:
        yield client.messages


def summary(message):
    blocks = [
        getattr(block, "input" if block.type == "tool_use" else block.type) for block in message.content
    ]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def whole_and_streamed(messages, max_tokens=1000, **fields):
    ask = {"model": "m", "messages": HI, "max_tokens": max_tokens, "extra_body": {"temperature": 0, **fields}}
    whole = messages.create(**ask)
    with messages.stream(**ask) as stream:
        assert summary(stream.get_final_message()) == summary(whole)
    return whole


def test_a_reply_and_its_counts_equal_chats(server, messages):
    as_chat = [{"role": "system", "content": "Be very brief."}, *HI]
    chat = server.ok("/v1/chat/completions", messages=as_chat, temperature=0, max_tokens=4)
    reply = whole_and_streamed(messages, 4, system="Be very brief.")
    assert summary(reply) == ([chat["choices"][0]["message"]["content"]], "max_tokens", None, 4)

    counted = messages.count_tokens(model="m", messages=HI, system="Be very brief.").input_tokens
    assert counted == chat["usage"]["prompt_tokens"]
    streamed = server.post(
        f"{ROUTE}?beta=true", messages=HI, system="Be very brief.", max_tokens=1, stream=True
    )
    for usage in (reply.usage.to_dict(), named_events_of(server, streamed)[0]["message"]["usage"]):
        assert usage["cache_read_input_tokens"] >= 16
        assert usage["input_tokens"] + usage["cache_read_input_tokens"] == counted


def test_thinking_text_and_calls_come_in_anthropics_order(server, messages):
    fields = {"tools": [CLOCK], **saying(THOUGHT_TEXT_AND_CALLS)}
    reply = whole_and_streamed(messages, **fields)
    assert summary(reply)[:2] == (["Hm, é", "One moment.", {"zone": "UTC"}, {}], "tool_use")

    def block(*deltas):
        return ["content_block_start", *deltas, "content_block_stop"]

    events = named_events_of(server, server.post(ROUTE, messages=HI, max_tokens=1000, stream=True, **fields))
    assert without_repeats([event.get("delta", {}).get("type", event["type"]) for event in events]) == [
        "message_start",
        *block("thinking_delta", "signature_delta"),
        *block("text_delta"),
        *block("input_json_delta") * 2,
        *("message_delta", "message_stop"),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": "noon"} for call in reply.content[2:]
    ]
    history = [*HI, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    assert messages.count_tokens(model="m", messages=history).input_tokens > reply.usage.output_tokens


def test_omitted_thinking_travels_in_its_signature(messages):
    thinking = {"type": "adaptive", "display": "omitted"}
    thought, _ = whole_and_streamed(messages, thinking=thinking, **saying("<think>Hm</think>Yes")).content
    assert (thought.thinking, unpack_reasoning(thought.signature)) == ("", "Hm")


def test_stop_reasons(messages):
    assert summary(whole_and_streamed(messages, **saying("ebb and flow")))[:3] == (
        ["ebb and flow"],
        "end_turn",
        None,
    )
    stopped = whole_and_streamed(messages, stop_sequences=["zz", " and"], **saying("ebb and flow"))
    assert summary(stopped)[:3] == (["ebb"], "stop_sequence", " and")
    assert whole_and_streamed(messages, ignore_eos=True).stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize(
    ("arguments", "stops", "expected"),
    [('{"a": yes}', [], {"INVALID_JSON": '{"a": yes}'}), ('{"a": 1, "b": "long"}', ["ong"], {"a": 1})],
)
def test_a_calls_input_is_an_object_whatever_the_model_wrote(messages, arguments, stops, expected):
    text = f'<tool_call>{{"name": "clock", "arguments": {arguments}}}</tool_call>'
    reply = whole_and_streamed(messages, tools=[CLOCK], stop_sequences=stops, **saying(text))
    assert summary(reply)[:2] == ([expected], "stop_sequence" if stops else "tool_use")


def test_an_output_format_and_a_demanded_tool_are_enforced(messages):
    pytest.importorskip("llguidance")
    schema = {"type": "object", "properties": {"zone": {"const": "UTC"}}, "required": ["zone"]}
    closed = {"format": {"type": "json_schema", "schema": {**schema, "additionalProperties": False}}}
    assert json.loads(whole_and_streamed(messages, output_config=closed).content[0].text) == {"zone": "UTC"}
    demand = {"tools": [{**CLOCK, "input_schema": schema}], "tool_choice": {"type": "tool", "name": "clock"}}
    assert summary(whole_and_streamed(messages, **demand))[:2] == ([{"zone": "UTC"}], "tool_use")


def error_of(reply):
    body = reply.json()
    assert body["type"] == "error" and body["error"].keys() == {"type", "message"}
    assert reply.headers["request-id"] == reply.headers["x-request-id"]
    return reply.status_code, body["error"]["type"]


def from_user(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"stop_sequences": ["a"] * 33}, "stop_sequences has 33"),
        (
            {"tools": [{"type": "web_search_20250305", "name": "web"}]},
            "tools[0]: the type 'web_search_20250305'",
        ),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management is not"),
        (from_user({"type": "document"}), "messages[0].content[0]: the type 'document' is not"),
        (from_user({"type": "text"}), "messages[0].content[0].text is required"),
        (from_user({"type": "thinking"}), "the role user cannot have"),
        (from_user({"type": "tool_result", "tool_use_id": "a"}), "no tool_use block before it"),
        (from_user({"type": "text", "text": "tide " * 300}), "prompt is too long"),
    ],
)
def test_refusals_name_the_field(server, fields, words):
    reply = server.post(ROUTE, **{"messages": HI, "max_tokens": 4, "stream": True, **fields})
    assert error_of(reply) == (400, "invalid_request_error") and words in reply.json()["error"]["message"]


def test_a_thread_is_refused_with_the_code_on_which_clients_do_without(server):
    error = server.post(ROUTE, messages=HI, max_tokens=1, thread={"type": "create"}).json()["error"]
    assert error["details"] == {"error_code": "thread_unsupported_request"}


def test_every_layer_of_the_server_gives_anthropics_errors(server, background):
    ask, http = {"messages": HI, "max_tokens": 1}, server.http
    assert error_of(http.post(ROUTE, json=ask, headers={"x-api-key": "wrong"})) == (
        401,
        "authentication_error",
    )
    assert error_of(http.post(ROUTE, content=bytes(33 << 20))) == (413, "request_too_large")
    assert error_of(http.post(f"{ROUTE}/count_tokens", content=b"[" * 200)) == (400, "invalid_request_error")
    assert error_of(http.post(f"{ROUTE}/batches", json=ask)) == (404, "not_found_error")
    assert error_of(server.post(ROUTE, **ask, model="claude")) == (404, "not_found_error")
    assert error_of(server.post(ROUTE, **ask, seed=BREAKS_DETOKENISING)) == (500, "api_error")

    wait_for(lambda: server.load() == (0, 0, 0))
    finished = server.metric('enginebox_requests_total{outcome="finished"}')
    with server.switches.on("hold"):
        held = background(server.post, ROUTE, **ask)
        server.switches.wait_until_reached("hold")
        assert error_of(server.post(ROUTE, **ask)) == (429, "rate_limit_error")
        assert server.post("/v1/responses", input="Hi").json()["error"]["code"] == "queue_full"
    assert held.result().status_code == 200
    wait_for(lambda: server.metric('enginebox_requests_total{outcome="finished"}') == finished + 1)


def test_a_stream_that_fails_ends_with_an_error_event(server, messages):
    ask = {"messages": HI, "max_tokens": 4, "stream": True}
    events = named_events_of(server, server.post(ROUTE, **ask, seed=BREAKS_DETOKENISING))
    assert [event["type"] for event in events] == ["message_start", "error"]
    with pytest.raises(anthropic.APIStatusError, match="planted"):
        list(messages.create(model="m", **ask, extra_body={"seed": BREAKS_DETOKENISING}))
