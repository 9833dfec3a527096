"""`LLM` and the server give the same prompt and the same reply for the same conversation."""

from types import SimpleNamespace

import pytest

from enginebox.runtime import LLM, RequestError, SamplingParams

from support.command import serving
from support.tool_templates import TOOL_TEMPLATES

# It mentions <think>, so it stands for a reasoning model. `opening` lets a test start the reasoning for it.
TEMPLATE = "{# <think> #}" + TOOL_TEMPLATES["hermes"] + "{{ opening }}"
HI = [{"role": "user", "content": "Hi"}]
CLOCK = {"function": {"parameters": {}, "name": "clock", "description": None}, "type": "function"}
CALL = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": '{"a": 1}'}}
HISTORY = [
    *HI,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "9 <|end|>"}]},
]
WRITTEN_CALL = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'


@pytest.fixture(scope="module")
def both(tiny_bundle):
    with (
        serving(tiny_bundle, "--threads", 1, "--seed", 3, "--chat-template", TEMPLATE) as server,
        LLM(tiny_bundle, threads=1, seed=3, chat_template=TEMPLATE) as llm,
    ):
        yield SimpleNamespace(server=server, llm=llm)


def agreed_reply(both, messages, params=None, **options):
    params = {"max_tokens": 70, "temperature": 1, "seed": 0, "n": 2, **(params or {})}
    result = both.llm.chat(messages, SamplingParams(**params), **options)
    reply = both.server.ok(
        "/v1/chat/completions", messages=messages, return_token_ids=True, **params, **options
    )

    assert result.prompt_token_ids == reply["prompt_token_ids"]
    for ours, served in zip(result.choices, reply["choices"], strict=True):
        message = served["message"]
        assert (ours.token_ids, ours.finish_reason) == (served["token_ids"], served["finish_reason"])
        assert (ours.content, ours.reasoning) == (
            message["content"] or "",
            message.get("reasoning_content", ""),
        )
        calls = [{"name": call.name, "arguments": call.arguments} for call in ours.tool_calls]
        assert calls == [call["function"] for call in message.get("tool_calls", [])]
    return result


def prompt_text(both, result):
    return both.server.ok("/detokenize", tokens=result.prompt_token_ids)["prompt"]


def test_developer_becomes_system(both):
    result = agreed_reply(both, [{"role": "developer", "content": "Be brief."}, *HI])
    assert "<|turn|>system\nBe brief." in prompt_text(both, result)


def test_the_engine_s_seed_stands_in_for_a_request_s(both):
    agreed_reply(both, HI, {"seed": None, "max_tokens": 12})


@pytest.mark.parametrize(
    "field",
    [
        {"temperature": 0.3},
        {"top_k": 2},
        {"top_p": 0.3},
        {"min_p": 0.5},
        {"repetition_penalty": 0.5},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"stop_token_ids": list(range(100, 300))},
    ],
    ids=lambda field: next(iter(field)),
)
def test_each_sampling_field_reaches_the_engine(both, field):
    changed = agreed_reply(both, HI, {"max_tokens": 20, **field})
    assert changed != both.llm.chat(HI, SamplingParams(max_tokens=20, temperature=1, seed=0, n=2))


def test_a_continued_message(both):
    result = agreed_reply(both, [*HI, {"role": "assistant", "content": "The"}], continue_final_message=True)
    assert prompt_text(both, result).endswith("assistant\nThe")


def test_tools_keep_their_key_order_and_a_history_of_calls_is_rendered(both):
    prompt = prompt_text(
        both, agreed_reply(both, HISTORY, {"max_tokens": 4}, tools=[CLOCK], tool_choice="none")
    )
    assert '[{"function": {"parameters": {}, "name": "clock"}, "type": "function"}]' in prompt
    assert '{"name": "clock", "arguments": {"a": 1}}' in prompt


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "clock"}}])
def test_forced_calls(both, choice):
    after_reasoning = {"chat_template_kwargs": {"opening": "</think>"}}
    result = agreed_reply(
        both, HI, tools=[CLOCK], tool_choice=choice, parallel_tool_calls=False, **after_reasoning
    )
    (call,) = result.choices[0].tool_calls
    assert (call.name, call.arguments, result.choices[0].finish_reason) == ("clock", "{}", "tool_calls")


def test_content_and_a_call_in_one_reply(both):
    reply = f"Wait.{WRITTEN_CALL}"
    after_reasoning = {"chat_template_kwargs": {"opening": "</think>"}}
    result = agreed_reply(
        both, HI, {"structured_outputs": {"choice": [reply]}}, tools=[CLOCK], **after_reasoning
    )
    choice = result.choices[0]
    assert (choice.text, choice.content, len(choice.tool_calls)) == (reply, "Wait.", 1)


def test_a_schema_waits_for_the_reasoning_to_end(both):
    params = {"structured_outputs": {"choice": ["yes"]}, "max_tokens": 9}
    result = agreed_reply(both, HI, params, chat_template_kwargs={"opening": "<think>"})
    choice = result.choices[0]
    assert choice.reasoning and (choice.text, choice.finish_reason) == ("", "length")


@pytest.mark.parametrize(
    "options",
    [
        {"tool_choice": "required"},
        {"tools": [CLOCK, CLOCK]},
        {"add_generation_prompt": True, "continue_final_message": True},
        {"chat_template_kwargs": {"tools": []}},
    ],
)
def test_refusals(both, options):
    with pytest.raises(RequestError) as refusal:
        both.llm.chat(HI, **options)
    error = both.server.post("/v1/chat/completions", messages=HI, **options).json()["error"]
    assert (str(refusal.value), refusal.value.param) == (error["message"], error["param"])
