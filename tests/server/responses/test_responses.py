"""/v1/responses on a running server, through OpenAI's client where that can show it."""

import json

import openai
import pytest

from support.agents import KEY, THOUGHT_TEXT_AND_CALLS, named_events_of, saying, without_repeats
from support.faults import BREAKS_DETOKENISING

ROUTE = "/v1/responses"
CLOCK = {"type": "function", "name": "clock"}
SHORT = {"model": "m", "temperature": 0, "max_output_tokens": 4}


@pytest.fixture(scope="module")
def server(agent_server):
    return agent_server


@pytest.fixture(scope="module")
def responses(server):
    """It checks each reply and event against the types that OpenAI publishes."""
    options = {"max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, **options) as client:
        yield client.responses


def without_ids(items):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in items]


def test_a_reply_equals_chats_whole_streamed_and_stored(server, responses):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "The tide"}]
    chat = server.ok("/v1/chat/completions", messages=messages, temperature=0, max_tokens=4)
    ask = {"instructions": "Be brief.", "input": "The tide", "metadata": {"run": "7"}, **SHORT}
    whole = responses.create(**ask)
    assert whole.output_text == chat["choices"][0]["message"]["content"]
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (chat["usage"]["prompt_tokens"], 4)
    assert whole.usage.input_tokens_details.cached_tokens >= 16
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (whole.instructions, whole.metadata) == ("Be brief.", {"run": "7"})

    *_, last = events = list(responses.create(**ask, stream=True))
    assert "".join(each.delta for each in events if each.type.endswith("delta")) == whole.output_text
    assert last.type == "response.incomplete"
    assert [responses.retrieve(made.id) for made in (whole, last.response)] == [whole, last.response]


def test_reasoning_text_and_calls_come_in_openais_order(server, responses):
    ask = {"input": "Time?", "tools": [CLOCK], **saying(THOUGHT_TEXT_AND_CALLS)}
    events = named_events_of(server, server.post(ROUTE, **ask, stream=True))

    def item(*inside):
        return ["output_item.added", *inside, "output_item.done"]

    assert without_repeats([event["type"][len("response.") :] for event in events]) == [
        *("created", "in_progress"),
        *item("content_part.added", "reasoning_text.delta", "reasoning_text.done", "content_part.done"),
        *item("content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *item("function_call_arguments.delta", "function_call_arguments.done") * 2,
        "completed",
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"].endswith("item.done")] == output
    for index, text in enumerate(["Hm, é", "One moment.", '{"zone": "UTC"}', "{}"]):
        deltas = [event for event in events if "delta" in event and event["output_index"] == index]
        assert "".join(event["delta"] for event in deltas) == text
        assert {event["item_id"] for event in deltas} == {output[index]["id"]}

    whole = server.ok(ROUTE, **ask)
    assert without_ids(whole["output"]) == without_ids(output)
    assert 0 < whole["usage"]["output_tokens_details"]["reasoning_tokens"] < whole["usage"]["output_tokens"]
    with responses.stream(model="m", input="Time?", extra_body=ask) as stream:
        assert stream.get_final_response().output_text == "One moment."


def test_a_call_goes_on_alike_when_replayed_referred_to_or_remembered(responses):
    tools = [{"type": "namespace", "name": "time", "description": "", "tools": [CLOCK]}]
    question = {"role": "user", "content": "Time?"}
    text = '<think>Hm</think><tool_call>{"name": "time__clock", "arguments": {}}</tool_call>'
    first = responses.create(model="m", input=[question], extra_body={"tools": tools, **saying(text)})
    call = first.output[-1]
    assert (call.namespace, call.name) == ("time", "clock")

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "noon"}
    references = [{"type": "item_reference", "id": first.output[0].id}, {"id": call.id}]
    *others, remembered = [
        responses.create(input=[question, *first.output, result], **SHORT),
        responses.create(input=[question, *references, result], **SHORT),
        responses.create(input=[result], previous_response_id=first.id, **SHORT),
    ]
    assert {(each.usage.input_tokens, each.output_text) for each in others} == {
        (remembered.usage.input_tokens, remembered.output_text)
    }
    listed = list(responses.input_items.list(remembered.id, order="asc", limit=3))
    assert [item.type for item in listed] == ["message", "reasoning", "function_call", "function_call_output"]
    assert listed[-1].output == "noon" and listed[::-1] == responses.input_items.list(remembered.id).data


def test_a_follow_up_drops_the_instructions_and_outlives_earlier_responses(responses):
    first = responses.create(input="One", instructions="Be brief.", **SHORT)
    second = responses.create(input="Two", previous_response_id=first.id, **SHORT)
    responses.delete(first.id)
    third = responses.create(input="Three", previous_response_id=second.id, **SHORT)
    texts = ["One", first.output_text, "Two", second.output_text, "Three"]
    replay = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    assert third.usage.input_tokens == responses.create(input=replay, **SHORT).usage.input_tokens


@pytest.mark.parametrize("how", ["deleted", "not stored", "too large"])
def test_a_forgotten_id_gets_openais_errors(server, how):
    metadata = {"padding": "x" * (1 << 20)} if how == "too large" else {}
    made = server.ok(ROUTE, input="One", store=how != "not stored", metadata=metadata, **SHORT)
    path = f"{ROUTE}/{made['id']}"
    assert made["store"] == (how == "deleted")
    if how == "deleted":
        assert server.http.delete(path).json() == {"id": made["id"], "object": "response", "deleted": True}

    for reply in (server.http.get(path), server.http.delete(path), server.http.get(f"{path}/input_items")):
        assert reply.status_code == 404
        assert reply.json()["error"]["message"] == f"Response with id '{made['id']}' not found."
    assert server.post(ROUTE, input=[{"id": made["output"][0]["id"]}]).status_code == 404
    reply = server.post(ROUTE, input="Two", previous_response_id=made["id"])
    assert reply.status_code == 400
    assert reply.json()["error"] == {
        "message": f"Previous response with id '{made['id']}' not found.",
        "type": "invalid_request_error",
        "param": "previous_response_id",
        "code": "previous_response_not_found",
    }


def test_stored_items_count_towards_the_limits_on_bodies(server):
    unread = {"type": "reasoning", "encrypted_content": "x" * 500_000}
    made = server.ok(ROUTE, input=[unread, {"role": "user", "content": "One"}], **SHORT)
    large = server.http.get(f"{ROUTE}/{made['id']}/input_items").json()["last_id"]
    assert "32 MB" in server.post(ROUTE, input=[{"id": large}] * 100).json()["error"]["message"]
    refused = server.post(ROUTE, input=[{"id": large}] * 20)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert server.post(ROUTE, input=[{"id": large}, {"role": "user", "content": "Two"}], **SHORT).is_success


def test_text_format_and_a_demanded_tool_are_enforced(responses):
    pytest.importorskip("llguidance")
    schema = {"properties": {"zone": {"const": "UTC"}}, "required": ["zone"], "additionalProperties": False}
    text = {"format": {"type": "json_schema", "name": "time", "schema": {"type": "object", **schema}}}
    assert json.loads(responses.create(model="m", input="Time?", text=text).output_text) == {"zone": "UTC"}
    tools = [{**CLOCK, "parameters": schema}]
    (call,) = responses.create(model="m", input="Time?", tools=tools, tool_choice=CLOCK).output
    assert (call.name, json.loads(call.arguments)) == ("clock", {"zone": "UTC"})


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [CLOCK, {"type": "web_search"}]}, "tools[1]", "'web_search' is not supported"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search' is not supported"),
        ({"tools": [{**CLOCK, "name": "a b"}]}, "tools[0].name", "pattern"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0]",
            "input_file",
        ),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0].image_url", "only text"),
        (
            {"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]},
            "input",
            "No tool call",
        ),
        ({"input": [{"type": "\ud800"}]}, "input[0]", "not supported"),
        ({"input": []}, "input", "input is empty"),
        ({"input": "tide " * 300}, "input", "context length"),
        ({"background": True}, "background", "not supported"),
        ({"truncation": "auto"}, "truncation", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"metadata": {"a": "\ud800"}}, None, "surrogate"),
    ],
)
def test_refusals_name_the_field(server, fields, param, words):
    body = json.dumps({"input": "Hi", "stream": True, **fields})
    reply = server.http.post(ROUTE, content=body, headers={"content-type": "application/json"})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param) and words in error["message"]


def test_a_stream_that_fails_says_so_and_is_not_stored(server, responses):
    events = named_events_of(server, server.post(ROUTE, input="Hi", seed=BREAKS_DETOKENISING, stream=True))
    assert [(event["sequence_number"], event["type"]) for event in events[2:]] == [
        (2, "error"),
        (3, "response.failed"),
    ]
    assert server.http.get(f"{ROUTE}/{events[-1]['response']['id']}").status_code == 404
    with pytest.raises(openai.APIError, match="planted"):
        list(responses.create(model="m", input="Hi", stream=True, extra_body={"seed": BREAKS_DETOKENISING}))
