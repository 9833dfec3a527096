"""Structured output and tools. The model's weights are random, so only the grammar can make it behave."""

import contextlib
import json
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from support.command import serving
from support.tool_templates import TOOL_TEMPLATES, UNKNOWN_FORMAT

pytest.importorskip("llguidance")  # so the rest need not run on Python 3.8

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]


class Day(pydantic.BaseModel):
    sky: Literal["sun", "rain"]


class Forecast(pydantic.BaseModel):
    days: list[Day] = pydantic.Field(min_length=1, max_length=2)
    sure: bool


FORECAST = openai.pydantic_function_tool(Forecast)
SCHEMA = FORECAST["function"]["parameters"]
CLOCK = {"type": "function", "function": {"name": "clock"}}
# Short, since the model has room for only 256 tokens.
SKY = {"properties": {"sky": {"enum": ["sun", "rain"]}}, "required": ["sky"]}
SMALL = {"type": "function", "function": {"name": "f", "parameters": SKY}}


@pytest.fixture(scope="module")
def server_with(tiny_bundle):
    servers = {}
    with contextlib.ExitStack() as stack:

        def start(template=None):
            if template not in servers:
                flags = ["--chat-template", template] if template else []
                servers[template] = stack.enter_context(serving(tiny_bundle, "--threads", 1, *flags))
            return servers[template]

        yield start


def contents(server, **body):
    reply = server.chat("Hi", **{"n": 4, "temperature": 1, "seed": 0, **body})
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"stop"}
    return [choice["message"]["content"] for choice in reply["choices"]]


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")


@pytest.mark.parametrize(
    ("demand", "pattern"),
    [
        ({"regex": r" a/b\d{2}🦜"}, r" a/b\d{2}🦜"),
        ({"choice": ['"a|b"', "c\n", "港"]}, '"a\\|b"|c\n|港'),
        ({"grammar": 'start: "(" /[ab]{3}/ ")"'}, r"\([ab]{3}\)"),
        ({"grammar": 'root ::= "x" digit digit\ndigit ::= [0-9]'}, r"x\d\d"),
        ({"grammar": '?start: "a" | "b"'}, "a|b"),
        ({"choice": ["<|turn|>"]}, r"<\|turn\|>"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
    ],
)
def test_structured_outputs_are_obeyed(server_with, demand, pattern):
    assert all(re.fullmatch(pattern, text) for text in contents(server_with(), structured_outputs=demand))


def test_json_has_bounded_whitespace_even_if_the_model_wants_nothing_else(server_with):
    server = server_with()
    spaces = {token: 100 for text in " \n\t" for token in server.ok("/tokenize", prompt=text)["tokens"]}
    demand = {"type": "json_schema", "json_schema": {"name": "f", "schema": SCHEMA}}
    for text in contents(server, response_format=demand, logit_bias=spaces):
        jsonschema.validate(json.loads(text), SCHEMA)


def test_json_object_gives_an_object(server_with):
    server = server_with()
    closers = {token: 9 for text in '"}' for token in server.ok("/tokenize", prompt=text)["tokens"]}
    for text in contents(server, response_format={"type": "json_object"}, logit_bias=closers):
        assert isinstance(json.loads(text), dict)


def test_the_openai_client_parses_and_streams_a_schema(server_with):
    completions = client_of(server_with()).chat.completions
    ask = {"model": "m", "messages": HI, "response_format": Forecast, "temperature": 0}
    message = completions.parse(**ask).choices[0].message
    with completions.stream(**ask) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == message.parsed
    assert isinstance(message.parsed, Forecast)
    assert completions.create(model="m", messages=[*HI, message, *HI], max_tokens=1).choices


UNIQUE = {
    "schema": {"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1, "uniqueItems": True}
}


def test_a_keyword_that_is_not_enforced_is_named_in_the_header(server_with):
    reply = server_with().post(
        CHAT, messages=HI, response_format={"type": "json_schema", "json_schema": UNIQUE}
    )
    assert reply.json()["choices"][0]["message"]["content"] == "[1]"
    assert reply.headers["x-enginebox-ignored"] == "schema.uniqueItems"


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ({"structured_outputs": {"grammar": "start: missing"}}, "missing"),
        ({"structured_outputs": {"grammar": "start: <|no_such_token|>"}}, "no_such_token"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {**UNIQUE, "strict": True}}},
            "uniqueItems",
        ),
        ({"structured_outputs": {"json": {"$ref": "#"}}}, "structured_outputs.json"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"choice": ["a"], "regex": "a"}}, "exactly one"),
        ({"structured_outputs": {"regex": "a" * 300_000}}, "262144"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "not both"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#"}}}},
            "response_format cannot",
        ),
    ],
)
def test_a_demand_that_cannot_be_met_is_refused(server_with, body, said):
    reply = server_with().post(CHAT, messages=HI, stream=True, **body)
    assert reply.status_code == 400 and said in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "template", [*TOOL_TEMPLATES.values(), UNKNOWN_FORMAT], ids=[*TOOL_TEMPLATES, "unknown"]
)
def test_demanded_calls_fit_their_schema_and_go_back_into_the_history(server_with, template):
    server = server_with(template)
    completions = client_of(server).chat.completions
    choice = {"type": "function", "function": {"name": "f"}}
    ask = {"model": "m", "messages": HI, "tools": [SMALL], "tool_choice": choice, "temperature": 0}
    (whole,) = completions.create(**ask).choices
    with completions.stream(**ask) as stream:
        (streamed,) = stream.get_final_completion().choices
    for reply in (whole, streamed):
        (call,) = reply.message.tool_calls
        assert (reply.finish_reason, call.function.name) == ("tool_calls", "f") and not reply.message.content
        assert call.function.arguments == whole.message.tool_calls[0].function.arguments
    Day.model_validate_json(call.function.arguments)

    history = [*HI, streamed.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "42"}]
    prompt = server.ok("/detokenize", tokens=server.ok("/tokenize", messages=history)["tokens"])["prompt"]
    assert "sky" in prompt and "42" in prompt


@pytest.mark.parametrize("family", ["hermes", "mistral_listed", "mistral_named"])
def test_required_calls_can_be_parallel(server_with, family):
    server = server_with(TOOL_TEMPLATES[family])
    tools = [CLOCK, {"type": "function", "function": {"name": "date"}}]
    counts = {}
    for parallel in (True, False):
        reply = server.chat(
            "Hi",
            tools=tools,
            tool_choice="required",
            parallel_tool_calls=parallel,
            n=8,
            temperature=9,
            seed=0,
        )
        made = [choice["message"]["tool_calls"] for choice in reply["choices"]]
        assert {call["function"]["name"] for calls in made for call in calls} == {"clock", "date"}
        counts[parallel] = max(len({call["id"] for call in calls}) for calls in made)
    assert counts[True] > counts[False] == 1


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", '<tool_call>\n{"name": "clock", "arguments": {"a": 1}}\n</tool_call>'),
        ("mistral_listed", '[TOOL_CALLS][{"name": "clock", "arguments": {"a": 1}}]'),
        ("mistral_named", '[TOOL_CALLS]clock[ARGS]{"a": 1}'),
        ("llama3", '{"name": "clock", "parameters": {"a": 1}}'),
    ],
)
def test_auto_reads_the_template_s_format_and_none_reads_nothing(server_with, family, text):
    server = server_with(TOOL_TEMPLATES[family])
    ask = {"tools": [CLOCK], "structured_outputs": {"choice": [f"<think>Hm</think>{text}"]}}
    reply = server.chat("Hi", **ask)
    message, usage = reply["choices"][0]["message"], reply["usage"]
    assert (message["reasoning"], message["reasoning_content"], message["content"]) == ("Hm", "Hm", None)
    assert 2 < usage["completion_tokens_details"]["reasoning_tokens"] < usage["completion_tokens"] - 2
    assert [call["function"] for call in message["tool_calls"]] == [
        {"name": "clock", "arguments": '{"a": 1}'}
    ]
    assert server.chat("Hi", **ask, tool_choice="none")["choices"][0]["message"]["content"] == text


@pytest.mark.parametrize("family", TOOL_TEMPLATES)
def test_auto_with_strict_tools_or_a_format_may_still_answer(server_with, family):
    server = server_with(TOOL_TEMPLATES[family])
    strict = {"type": "function", "function": {"name": "clock", "strict": True}}
    assert server.chat("Hi", tools=[strict], max_tokens=9)["choices"][0]["message"]["content"]
    demand = {"type": "json_schema", "json_schema": {"name": "f", "schema": {"const": 7}}}
    reply = server.chat("Hi", tools=[strict], response_format=demand, n=16, temperature=9, seed=0)
    whole = [choice for choice in reply["choices"] if choice["finish_reason"] != "length"]
    assert {choice["message"]["content"] for choice in whole} == {"7", None}


def test_a_demanded_call_that_is_cut_off_leaves_no_markup(server_with):
    reply = server_with(TOOL_TEMPLATES["hermes"]).chat(
        "Hi", tools=[CLOCK], tool_choice="required", max_tokens=14
    )
    assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == ("", "length")


def test_llama_s_parallel_calls_go_back_one_to_a_turn(server_with):
    server = server_with(TOOL_TEMPLATES["llama3"])
    calls = [{"id": name, "function": {"name": name}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"]
    ids = server.ok("/tokenize", messages=[*HI, {"role": "assistant", "tool_calls": calls}, *results])[
        "tokens"
    ]
    prompt = server.ok("/detokenize", tokens=ids)["prompt"]
    assert re.findall(r'"([fg])"|\n([FG])', prompt) == [("f", ""), ("", "F"), ("g", ""), ("", "G")]


def test_auto_is_refused_where_the_format_is_unknown(server_with):
    reply = server_with(UNKNOWN_FORMAT).post(CHAT, messages=HI, tools=[CLOCK])
    assert reply.status_code == 400 and reply.json()["error"]["param"] == "tool_choice"


def test_a_template_without_tools_is_told_of_them_in_the_text(server_with):
    server = server_with(
        "{% for m in messages if m.role != 'tool' %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    )
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": '{"zone": 3}'}}
    history = [
        *HI,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "42"},
    ]
    ids = server.ok("/tokenize", messages=history, tools=[CLOCK])["tokens"]
    prompt = server.ok("/detokenize", tokens=ids)["prompt"]
    assert '{"name": "clock"}' in prompt and '{"zone": 3}' in prompt and "user: <tool_response>\n42" in prompt


def test_a_thought_that_the_prompt_opened_is_free_of_the_schema(server_with):
    server = server_with("{{ messages[0].content }}{{ mood }}<think>")
    reply = server.chat(
        "Hi",
        structured_outputs={"choice": ["yes"]},
        max_tokens=9,
        return_token_ids=True,
        chat_template_kwargs={"mood": " now"},
    )
    message = reply["choices"][0]["message"]
    assert message["reasoning_content"] and message["content"] == ""
    assert server.ok("/detokenize", tokens=reply["prompt_token_ids"])["prompt"] == "Hi now<think>"
