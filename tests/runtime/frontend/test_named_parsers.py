"""--tool-call-parser and --reasoning-parser, which overrule what the chat template shows."""

import pytest

from enginebox.runtime import EngineboxError
from enginebox.runtime.frontend.markup import TOOL_CALL_PARSERS
from enginebox.runtime.frontend.tool_formats.detection import FORMATS

from support.scripted_chat import ScriptedChat, with_markers_as_tokens
from support.tool_templates import TEMPLATES_BY_FORMAT, TOOL_TEMPLATES, UNKNOWN_FORMAT

TOOLS = [{"type": "function", "function": {"name": "tides"}}]
BY_NAME = {each.name: each for each in FORMATS}


@pytest.fixture(scope="module")
def bundle(tiny_bundle, tmp_path_factory):
    return with_markers_as_tokens(tiny_bundle, tmp_path_factory.mktemp("v"), are_control_tokens=True)


@pytest.mark.parametrize("parser", TOOL_CALL_PARSERS)
def test_a_named_parser_reads_calls_that_the_template_does_not_show(bundle, parser):
    tool_format = BY_NAME[TOOL_CALL_PARSERS[parser]]
    template = TEMPLATES_BY_FORMAT["Harmony"] if parser == "openai" else UNKNOWN_FORMAT
    chat = ScriptedChat(bundle, template, tool_call_parser=parser)
    reply = chat.says(tool_format.write_call("tides", {"port": "Wick"}), tools=TOOLS)
    assert reply.calls == [("tides", {"port": "Wick"})]


def test_a_parser_that_contradicts_the_template_wins_with_a_warning(bundle, caplog):
    chat = ScriptedChat(bundle, TOOL_TEMPLATES["hermes"], tool_call_parser="llama3_json")
    assert chat.says('{"name": "tides", "parameters": {}}', tools=TOOLS).calls == [("tides", {})]
    assert "in the Hermes format" in caplog.text


def test_the_template_chooses_between_mistrals_formats(bundle, caplog):
    chat = ScriptedChat(bundle, TOOL_TEMPLATES["mistral_named"], tool_call_parser="mistral")
    assert chat.says("[TOOL_CALLS]tides[ARGS]{}", tools=TOOLS).calls == [("tides", {})]
    assert not caplog.text


def test_a_named_reasoning_parser_splits_the_reply_and_a_grammar_leaves_room_for_it(bundle):
    reply = ScriptedChat(bundle, UNKNOWN_FORMAT, "gemma4").says("<|channel>thought Hm.<channel|>Yes")
    assert (reply.reasoning, reply.content) == ("Hm.", "Yes")
    said = {"text": "<think>Hm.</think>7", "schema": {"type": "integer"}}
    assert ScriptedChat(bundle, UNKNOWN_FORMAT).says(**said) is None
    assert ScriptedChat(bundle, UNKNOWN_FORMAT, "qwen3").says(**said).content == "7"


@pytest.mark.parametrize(
    "name, options",
    [
        ("Harmony", {"tool_call_parser": "hermes"}),
        ("Harmony", {"reasoning_parser": "qwen3"}),
        ("Hermes", {"tool_call_parser": "openai"}),
        ("Hermes", {"reasoning_parser": "openai_gptoss"}),
    ],
)
def test_harmony_mixes_with_no_other_format(bundle, name, options):
    with pytest.raises(EngineboxError, match="Harmony templates"):
        ScriptedChat(bundle, TEMPLATES_BY_FORMAT[name], **options)
