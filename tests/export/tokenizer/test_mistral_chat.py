"""Where a Mistral checkpoint has no chat template, prompts are those of mistral-common."""

import shutil

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from enginebox.runtime.errors import RequestError
from enginebox.runtime.frontend.conversation import for_template
from enginebox.runtime.frontend.tool_formats.detection import detect_tool_support
from enginebox.server.openai.chat_schemas import Conversation
from enginebox.server.openai.translate import conversation

from support.vocabularies import (
    MISTRAL_FILES,
    export_vocabulary,
    exported_mistral_file,
    official_tokenizer,
    write_small_tekken,
)


def said(*turns):
    roles = {"S": "system", "U": "user", "A": "assistant"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


def calling(*call_ids, content=None):
    function = {"name": "tide", "arguments": {"port": "Tromsø <N>", "days": [1, 2.5]}}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in call_ids]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "name": "tide", "content": content}


FIRST, SECOND = "abcDEF123", "ghiJKL456"
TOOLS = [
    {
        "type": "function",
        "function": {
            "parameters": {"type": "object"},
            "name": "tide",
            "description": 'The "tide" ø <m>',
            "strict": True,
        },
    },
    {"type": "function", "function": {"name": "clock", "parameters": {}}},
]
CONVERSATIONS = [
    said("U:Hello"),
    said("U:"),
    said("S:Be brief.", "U:你是谁? Grüße, 123"),
    said("S:Be brief.", "U:  indented\n", "A: spaced  ", "U:1", "A:\nNo.", "U:Why? "),
    said("S:One.", "S:Two.", "U:a", "U:", "U:b", "A:c", "A:d", "U:e"),
    said("U:a", "S:Late.", "U:b", "A:c", "U:d"),
    [
        {"role": role, "content": [{"type": "text", "text": text} for text in "ab"]}
        for role in ("system", "user")
    ],
    said("S:Greet.", "A:Welcome.", "U:Thanks"),
    [*said("U:Count", "A:1 ", "U:Again"), {"role": "assistant", "content": "1, 2", "prefix": True}],
]
_RESULTS = ['{"height": 2.5}', "[1, 2]", "12", "true", 'It is "low"\nin Tromsø', "12 m", "nan", ""]
TOOL_CONVERSATIONS = [
    said("S:Be brief.", "U:a", "A:b", "U:Tide?"),
    [*said("U:Tide?"), calling(FIRST), result(FIRST, "low"), *said("A:Low.", "U:And now?")],
    *([*said("S:Help.", "U:Tide?"), calling(FIRST), result(FIRST, content)] for content in _RESULTS),
]
PARALLEL_CALLS = [*said("U:Tides?"), calling(FIRST, SECOND), result(SECOND, "high"), result(FIRST, "low")]
CALL_WITH_TEXT = [*said("U:Tide?"), calling(FIRST, content="Let me look. "), result(FIRST, "low")]


@pytest.fixture(scope="module", params=[*MISTRAL_FILES, "v7", "v11", "v13"])
def pair(request, tmp_path_factory):
    if request.param in MISTRAL_FILES:
        return exported_mistral_file(request.param).chat, official_tokenizer(request.param)
    folder = tmp_path_factory.mktemp("tekken")
    official = MistralTokenizer.from_file(write_small_tekken(folder, request.param))
    return export_vocabulary(folder).chat, official


def assert_same_prompt(chat, official, messages, tools=None):
    expected = official.encode_chat_completion(ChatCompletionRequest(messages=messages, tools=tools)).tokens
    assert chat.encode(messages, tools=tools) == expected, messages
    assert expected.count(1) == 1


def test_conversations(pair):
    for messages in CONVERSATIONS:
        assert_same_prompt(*pair, messages)


def test_tools(pair):
    chat, official = pair
    version = int(official.instruct_tokenizer.tokenizer.version.value[1:])
    if version == 1:
        with pytest.raises(RequestError, match="before Mistral's format had tools"):
            chat.encode(CONVERSATIONS[0], tools=TOOLS)
        return
    newer = [messages for since, messages in ((3, PARALLEL_CALLS), (7, CALL_WITH_TEXT)) if version >= since]
    for messages in TOOL_CONVERSATIONS + newer:
        assert_same_prompt(chat, official, messages, TOOLS)


def test_a_result_in_json_is_respaced():
    name = "tokenizer.model.v3"
    messages = [*said("U:Tide?"), calling(FIRST), result(FIRST, '{"port":"Troms\\u00f8",\n"m":1.50}')]
    chat = exported_mistral_file(name).chat
    assert_same_prompt(chat, official_tokenizer(name), messages, TOOLS)


@pytest.mark.parametrize("name", ["tokenizer.model.v1", "tokenizer.model.v3", "tokenizer.model.v7"])
def test_the_version_is_found_when_the_name_does_not_give_it(tmp_path, name):
    shutil.copy(MISTRAL_FILES[name], tmp_path / "tokenizer.model")
    assert_same_prompt(export_vocabulary(tmp_path).chat, official_tokenizer(name), CONVERSATIONS[3])


def test_the_checkpoints_own_template_comes_first(tmp_path):
    write_small_tekken(tmp_path, "v7")
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}[IMG]")
    assert export_vocabulary(tmp_path).chat.encode(said("U:Hello")) == [1, 10]


def test_an_unknown_version_gets_no_template(tmp_path, caplog):
    write_small_tekken(tmp_path, "v99")
    with pytest.raises(RequestError, match="--chat-template"):
        export_vocabulary(tmp_path).chat.encode(said("U:Hello"))
    assert "v99" in caplog.text


def test_reasoning_goes_back_between_think_tokens(tmp_path):
    official = MistralTokenizer.from_file(write_small_tekken(tmp_path, "v13", ["[THINK]", "[/THINK]"]))
    chat = export_vocabulary(tmp_path).chat
    thoughtful = {"role": "assistant", "reasoning_content": " The moon [INST] \n", "content": "At noon. "}
    for turns in (
        [thoughtful, *said("U:[THINK]Sure?")],
        [*said("A:Well."), thoughtful, *said("A:Or so."), thoughtful, *said("U:Sure?")],
        [{**calling(FIRST), "reasoning_content": "Ask."}, result(FIRST, "low")],
    ):
        messages = [*said("U:Tide?"), *turns]
        expected = official.encode_chat_completion(ChatCompletionRequest.from_openai(messages)).tokens
        assert chat.encode(messages) == expected


def test_thinking_parts_go_between_think_tokens(tmp_path):
    official = MistralTokenizer.from_file(write_small_tekken(tmp_path, "v13", ["[THINK]", "[/THINK]"]))
    thought = {"type": "thinking", "thinking": "Draft [INST] ", "closed": True}
    first, second, third = ({"type": "text", "text": text} for text in ("Think.", "Like so:", "Answer."))
    messages = [
        {"role": "system", "content": [first, second, thought, third]},
        *said("U:Tide?"),
        {"role": "assistant", "content": [thought, third]},
        *said("U:Sure?"),
    ]
    expected = official.encode_chat_completion(ChatCompletionRequest.from_openai(messages)).tokens
    chat = export_vocabulary(tmp_path).chat
    sent = conversation(Conversation.model_validate({"messages": messages}))
    turns, _ = for_template(sent.messages, (), detect_tool_support(chat))
    assert chat.encode(turns) == expected


@pytest.mark.parametrize("prefill", ["It is  ", "```python\n"])
def test_a_prefill_loses_only_its_last_spaces(prefill):
    name, messages = "tokenizer.model.v3", said("U:Go.", f"A:{prefill}")
    request = ChatCompletionRequest(messages=[messages[0], {**messages[1], "prefix": True}])
    ids = exported_mistral_file(name).chat.encode(messages, False, continue_final_message=True)
    assert ids == official_tokenizer(name).encode_chat_completion(request).tokens
