"""Replies that are cut, malformed or continued, in the formats that write JSON, whole and a character at a time."""

import pytest

from enginebox.runtime import LLM, SamplingParams
from enginebox.runtime.bundle.bundle import Bundle
from enginebox.runtime.frontend.deltas import group_parts
from enginebox.runtime.frontend.reply_parser import Expectation
from enginebox.runtime.frontend.tool_formats.granite import Granite
from enginebox.runtime.frontend.tool_formats.hermes import Hermes
from enginebox.runtime.frontend.tool_formats.json_calls import ListedCallFormat
from enginebox.runtime.frontend.tool_formats.llama3 import Llama3
from enginebox.runtime.frontend.tool_formats.mistral import MistralListed, MistralNamed
from enginebox.runtime.text.detokenizer import Detokenizer
from enginebox.runtime.text.tokenizer import Tokenizer

from support.tool_templates import TOOL_TEMPLATES

ARGUMENTS = '{"port": "St. Ives"}'
TIDES = ("tides", ARGUMENTS)
JSON_FORMATS = [MistralNamed(), MistralListed(), Hermes(), Granite(), Llama3()]
every_format = pytest.mark.parametrize("tool_format", JSON_FORMATS, ids=lambda each: type(each).__name__)


def written(tool_format, *arguments):
    calls = [tool_format.write_call("tides", 0).replace("0", each) for each in arguments]
    if isinstance(tool_format, Llama3):
        return "; ".join(calls)
    if isinstance(tool_format, ListedCallFormat):
        return "".join(calls).replace(f"]{tool_format.opener}[", ", ")
    return "".join(calls)


def parse(tool_format, text, **expected):
    """The reasoning, the content, the calls, and whether the reply counts as having made calls."""
    results = []
    for pieces in ([text], [*text, ""]):
        parser = tool_format.parser(Expectation(tool_names={"tides"}, **expected))
        parts = [
            part for count, piece in enumerate(pieces, 1) for part in parser.feed(piece, count == len(pieces))
        ]
        reasoning, content, deltas = group_parts(parts)
        calls = [
            (call.name, "".join(delta.arguments for delta in deltas if delta.index == call.index))
            for call in deltas
            if call.id
        ]
        results.append((reasoning, content, calls, parser.made_calls))
    assert results[0] == results[1]
    return results[0]


@every_format
@pytest.mark.parametrize(
    "malformed",
    [
        '{"port": "Ness"',
        '{"port": "Ness}',
        '{"port: "Ness"}',
        '{"a": [1, 2}',
        '{"a": {"b": 1',
        '{"a": 1}}',
        "oops",
        "{'a': 1}",
    ],
)
def test_a_malformed_call_does_not_take_the_next_with_it(tool_format, malformed):
    _, _, calls, made_calls = parse(tool_format, written(tool_format, malformed, ARGUMENTS))
    assert calls[-1] == TIDES and made_calls


@every_format
def test_markers_in_a_valid_string_are_text(tool_format):
    arguments = f'{{"a": "{tool_format.opener}</tool_call>{{", "name": {{"name": "\\\\"}}}}'
    assert parse(tool_format, written(tool_format, arguments)) == ("", "", [("tides", arguments)], True)


@every_format
def test_a_reply_that_ends_inside_a_call_has_not_made_calls(tool_format):
    text = written(tool_format, "{}", ARGUMENTS).partition(".")[0]
    assert parse(tool_format, text)[2:] == ([("tides", "{}"), ("tides", '{"port": "St')], False)


@every_format
def test_a_call_in_a_thought_counts_only_if_it_is_whole_and_the_thought_is_left_open(tool_format):
    call = written(tool_format, ARGUMENTS)
    half = call.partition(".")[0]
    assert parse(tool_format, f"<think>Ask.\n{call}") == ("Ask.", "", [TIDES], True)
    assert parse(tool_format, f"<think>Ask.\n{half}") == (f"Ask.\n{half}", "", [], False)
    assert parse(tool_format, f"<think>Ask.\n{call}</think>No.") == (f"Ask.\n{call}", "No.", [], False)


@every_format
def test_a_call_that_the_prompt_began_is_reported_whole(tool_format):
    call = written(tool_format, ARGUMENTS)
    for cut in (call.index("ides"), call.index("Ives")):
        assert parse(tool_format, call[cut:], may_think=False, answer_so_far=call[:cut]) == (
            "",
            "",
            [TIDES],
            True,
        )


def test_an_answer_that_only_began_like_a_call_is_not_repeated():
    assert parse(Llama3(), 'Ada"}', may_think=False, answer_so_far='{"name": "') == ("", 'Ada"}', [], False)


@pytest.mark.parametrize(
    ("stop", "keeps_stop", "expected"),
    [
        ("<|turn|>", False, "a"),
        ("<|turn|>", True, "a<|turn|>"),
        ("b<|turn|>c", False, "a"),
        ("<|turn|>c", False, "ab"),
        ("|", False, "abcd"),
    ],
)
def test_a_stop_string_may_spell_a_hidden_control_token(tiny_llama, stop, keeps_stop, expected):
    tokenizer = Tokenizer(Bundle.read(tiny_llama.bundle))
    detokenizer = Detokenizer(
        tokenizer, SamplingParams(stop=[stop], include_stop_str_in_output=keeps_stop), False
    )
    text = ""
    for token in tokenizer.encode("a<|turn|>b<|turn|>cd", False):
        has_stopped = detokenizer.push(token)
        text += detokenizer.take()
        if has_stopped:
            break
    assert text == expected


@pytest.fixture(scope="module")
def says(tiny_llama):
    pytest.importorskip("llguidance")
    with LLM(tiny_llama.bundle, chat_template=TOOL_TEMPLATES["hermes"], threads=1) as llm:

        def reply(text, prefill=None, stop=()):
            messages = [{"role": "user", "content": "Go."}]
            messages += [{"role": "assistant", "content": prefill}] if prefill else []
            params = SamplingParams(structured_outputs={"choice": [text]}, stop=stop, max_tokens=100)
            tools = [{"type": "function", "function": {"name": "tides"}}]
            return llm.chat(messages, params, tools=tools, continue_final_message=bool(prefill)).choices[0]

        yield reply


@pytest.mark.parametrize(("stop", "reason"), [(".", "stop"), ("</tool_call>", "tool_calls")])
def test_a_stop_string_inside_a_call_is_the_finish_reason(says, stop, reason):
    assert (
        says(
            f'<tool_call>{{"name": "tides", "arguments": {ARGUMENTS}}}</tool_call>', stop=[stop]
        ).finish_reason
        == reason
    )


@pytest.mark.parametrize(
    ("prefill", "expected"),
    [
        ("<think>\nThe moon is", (" full.", "Noon.")),
        ("<think>", ("full.", "Noon.")),
        ("<think>Hm.</think>It is", ("", " full.</think>Noon.")),
        ("The tag <think> is", ("", " full.</think>Noon.")),
    ],
)
def test_a_continued_reply_goes_on_where_the_prompt_left_off(says, prefill, expected):
    choice = says(" full.</think>Noon.", prefill)
    assert (choice.reasoning, choice.content) == expected
