"""Replies split into reasoning, content and calls, and split the same way wherever their text is cut."""

import json
import random
import re

import pytest

from enginebox.runtime.frontend.deltas import ContentDelta, ReasoningDelta, ToolCallDelta, group_parts
from enginebox.runtime.frontend.markup import ReasoningMarkers
from enginebox.runtime.frontend.reply_parser import Expectation, ReplyParser
from enginebox.runtime.frontend.tool_formats.detection import FORMATS
from enginebox.runtime.frontend.tool_formats.hermes import Hermes
from enginebox.runtime.frontend.tool_formats.llama3 import Llama3
from enginebox.runtime.frontend.tool_formats.mistral import MistralListed, MistralNamed

HERMES, LLAMA3, MISTRAL_LISTED, MISTRAL_NAMED = Hermes(), Llama3(), MistralListed(), MistralNamed()
ARGUMENTS = json.dumps({"city": 'Pa"}]\\</tool_call>', "days": [1, {"a": 2}]})
WEATHER, CLOCK = ("weather", ARGUMENTS), ("clock", "{}")
FIRST = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
SECOND = '{"name": "clock", "arguments": {}}'
LLAMA_CALL = FIRST.replace("arguments", "parameters")

CASES = [
    (None, "  Plain <think> text \n", ("", "  Plain <think> text \n", [])),
    (None, "\n<think>\nHm, <b>.\n</think>\n\nYes. ", ("Hm, <b>.", "Yes. ", [])),
    (None, "<think>cut off </thi", ("cut off </thi", "", [])),
    (None, "<thi", ("", "<thi", [])),
    (None, f"<tool_call>{SECOND}</tool_call>", ("", f"<tool_call>{SECOND}</tool_call>", [])),
    (HERMES, "a < b <tool \n", ("", "a < b <tool \n", [])),
    (
        HERMES,
        f"<think>Hm</think>Wait.\n<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>\n",
        ("Hm", "Wait.", [WEATHER, CLOCK]),
    ),
    (
        HERMES,
        f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "weather"}}</tool_call>Ok',
        ("", "Ok", [WEATHER]),
    ),
    (HERMES, '<tool_call>{"name": "clock"}</tool_call>', ("", "", [CLOCK])),
    (HERMES, '<tool_call>{"name": "clock", "arguments": "{}"}', ("", "", [CLOCK])),
    (HERMES, f"<tool_call>{SECOND[:-1]}</tool_call><tool_call>{FIRST}", ("", "", [CLOCK, WEATHER])),
    (HERMES, "Use <tool_call> tags. ", ("", "Use <tool_call> tags. ", [])),
    (HERMES, '<tool_call>{"name": 5}</tool_call>', ("", '<tool_call>{"name": 5}</tool_call>', [])),
    (HERMES, '<tool_call>{"name": "clock", "arguments": {"a', ("", "", [("clock", '{"a')])),
    (
        MISTRAL_LISTED,
        f'[TOOL_CALLS] [{FIRST[:-1]}, "id": "abcdefghi"}}, {SECOND}]',
        ("", "", [WEATHER, CLOCK]),
    ),
    (MISTRAL_LISTED, "[1, 2]", ("", "[1, 2]", [])),
    (
        MISTRAL_NAMED,
        f"Wait.[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}[TOOL_CALLS]clock[ARGS]{{}}",
        ("", "Wait.", [WEATHER, CLOCK]),
    ),
    (LLAMA3, f"{LLAMA_CALL}; {SECOND}", ("", "", [WEATHER, CLOCK])),
    (LLAMA3, f'<|python_tag|>{{"type": "function", {LLAMA_CALL[1:]}', ("", "", [WEATHER])),
    (LLAMA3, ' {"name": "Ada", "parameters": {}}', ("", ' {"name": "Ada", "parameters": {}}', [])),
    (LLAMA3, '{"answer": 1}', ("", '{"answer": 1}', [])),
    (LLAMA3, " Sunny.", ("", " Sunny.", [])),
]


def parser_for(tool_format, **expected):
    expectation = Expectation(tool_names={"weather", "clock"}, **expected)
    return tool_format.parser(expectation) if tool_format else ReplyParser(expectation)


def parse(pieces, tool_format=None, **expected):
    parser = parser_for(tool_format, **expected)
    parts = []
    for number, piece in enumerate(pieces, 1):
        parts += parser.feed(piece, is_last=number == len(pieces))
    reasoning, content, call_deltas = group_parts(parts)
    calls = []
    for call in call_deltas:
        if call.id:
            assert call.index == len(calls)
            calls.append((call.name, ""))
        name, arguments = calls[call.index]
        calls[call.index] = name, arguments + call.arguments
    return reasoning, content, calls


@pytest.mark.parametrize(("tool_format", "text", "expected"), CASES)
def test_replies_are_split_as_their_format_says(tool_format, text, expected):
    assert parse([text], tool_format) == expected
    assert parse([*text, ""], tool_format) == expected


@pytest.mark.parametrize("tool_format", [None, *FORMATS])
def test_any_text_streams_to_what_it_gives_whole(tool_format):
    rng = random.Random(0)
    words = [FIRST, SECOND, ARGUMENTS, '{"name": "clock"', ', "arguments": ', "<think>", "</think>", "clock"]
    words += ['{"name"', '{"a": "', "[ARGS]{"]
    words += '{}[]"\\,:; \n\xa0x<'
    if tool_format:
        call = tool_format.write_call("weather", {"city": "a", "days": [1]})
        words += [*tool_format.markers, *re.split(r"(?=<)", call), call, call[: call.index("days")]] * 3
        words += ["<response>", "</response>", "<|channel|>analysis<|message|>"]
    for _ in range(1500):
        text = "".join(rng.choices(words, k=rng.randint(1, 9)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 30)))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None])]  # noqa: B905
        assert parse(pieces, tool_format) == parse([text], tool_format), text


def test_a_prompt_can_open_the_thought():
    assert parse(["\nHm</th", "ink>\nYes"], is_thinking=True) == ("Hm", "Yes", [])


def test_only_the_first_call_is_kept_where_parallel_calls_are_off():
    assert parse([f"[TOOL_CALLS][{FIRST}, {SECOND}]"], MISTRAL_LISTED, parallel_calls=False) == (
        "",
        "",
        [WEATHER],
    )


def test_arguments_stream_before_their_call_is_complete():
    (call,) = parser_for(HERMES).feed('<tool_call>{"name": "weather", "arguments": {"ci', is_last=False)
    assert (call.name, call.arguments) == ("weather", '{"ci')


def test_parts_keep_the_order_in_which_they_were_written():
    parts = parser_for(HERMES).feed(
        f"<think>Hm</think>Wait.<tool_call>{SECOND}</tool_call>Done.", is_last=True
    )
    call = ToolCallDelta(0, parts[2].id, *CLOCK)
    assert parts == [ReasoningDelta("Hm"), ContentDelta("Wait."), call, ContentDelta("Done.")]


def test_reasoning_markers_are_the_format_s_to_choose():
    markers = ReasoningMarkers("[THINK]", "[/THINK]")
    assert parse("[THINK]Hm[/THINK]<think>", MISTRAL_NAMED, reasoning=markers) == ("Hm", "<think>", [])


@pytest.mark.parametrize("tool_format", FORMATS)
def test_a_format_parses_the_calls_that_it_writes(tool_format):
    assert parse([tool_format.write_call("weather", json.loads(ARGUMENTS))], tool_format) == (
        "",
        "",
        [WEATHER],
    )
