"""A request reaches a template as it does in transformers, and gets empty fields only where it must."""

import pytest
import transformers

from enginebox.runtime import RequestError
from enginebox.runtime.bundle.bundle import Bundle
from enginebox.runtime.frontend.chat import ChatEncoder
from enginebox.runtime.frontend.chat_dicts import read_messages, read_tools
from enginebox.runtime.frontend.conversation import for_template
from enginebox.runtime.frontend.tool_formats.detection import detect_tool_support
from enginebox.runtime.text.tokenizer import Tokenizer

ASK = {"role": "user", "content": "Tide?"}
TOOLS = [{"type": "function", "function": {"name": "tides"}}]


def each_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


@pytest.fixture(scope="module")
def encoder(tiny_llama):
    bundle = Bundle.read(tiny_llama.bundle)
    tokenizer = Tokenizer(bundle)
    return lambda template: ChatEncoder(bundle, tokenizer, 4096, template)


def prompt(chat, messages, tools=(), continues=False):
    turns, definitions = for_template(read_messages(messages), read_tools(tools), detect_tool_support(chat))
    return chat.tokenizer.decode(chat.encode(turns, False, None, definitions, continues))


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content | trim }}\n;",
        "{{ m.content | trim }} ;",
        "{{ m.content is defined }}{{ m.content }}",
        "{{ m.thinking }}/{{ m.reasoning }}/{{ m.reasoning_content }}/{{ m.content }}",
        "{{ 'rule' if m.role == 'developer' else m.role[0] == 'd' }}{{ m.content }}",
        "{{ {'b': 1, 'a': 'ø'} | tojson(true, none, (',', ':'), true) }}{{ m.content }}",
    ],
)
def test_prompts_equal_those_of_transformers(tiny_llama, encoder, body):
    messages = [
        {"role": "developer", "content": "Be brief."},
        ASK,
        {"role": "assistant", "content": None, "reasoning": "Hm."},
        {"role": "assistant", "content": "It is \n", "reasoning_content": "So."},
    ]
    reference = transformers.AutoTokenizer.from_pretrained(tiny_llama.checkpoint)
    options = {"chat_template": each_message(body), "continue_final_message": True, "tokenize": False}
    expected = reference.apply_chat_template(messages, **options)
    assert prompt(encoder(each_message(body)), messages, continues=True) == expected


@pytest.mark.parametrize(
    ("needs", "expected"),
    [
        ("''", '{"name": "tides"}'),
        ("f.description + ''", '{"name": "tides", "description": ""}'),
        ("f.parameters.properties.items() | join", '{"name": "tides", "parameters": {"properties": {}}}'),
        (
            "f.description + f.parameters.items() | join",
            '{"name": "tides", "description": "", "parameters": {}}',
        ),
        ("messages[-1].content + ''", '{"name": "tides"}'),
    ],
)
def test_a_missing_field_is_tried_empty(encoder, needs, expected):
    template = (
        "{% for f in tools | map(attribute='function') %}{% set x = "
        + needs
        + " %}{{ f | tojson }}{% endfor %}"
    )
    assert prompt(encoder(template), [ASK, {"role": "assistant"}], TOOLS) == expected


def test_a_message_that_is_written_twice_is_continued_at_the_second(encoder):
    assert (
        prompt(encoder(each_message("{{ m.content }}={{ m.content }};")), [ASK], continues=True)
        == "Tide?=Tide?"
    )


def test_a_refusal_that_no_empty_field_mends_is_reported_as_it_first_came(encoder):
    with pytest.raises(RequestError, match="tools is None"):
        prompt(encoder("{{ raise_exception('tools is ' ~ tools) }}"), [ASK])


def test_reasoning_becomes_a_part_for_a_template_that_reads_only_that(encoder):
    parts = "{% for p in m.content %}{{ p.text or '[THINK]' + p.thinking + '[/THINK]' }}{% endfor %}"
    chat = encoder(
        each_message("{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}")
    )
    messages = [ASK, {"role": "assistant", "content": "Noon.", "reasoning_content": "Hm."}]
    assert prompt(chat, messages) == "Tide?[THINK]Hm.[/THINK]Noon."


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("<tool_call>{{ f | tojson }}</tool_call>", "Hermes"),
        ("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", "Mistral"),
        ("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}", "Llama 3"),
        ("<tool_call>{{ f }}</tool_call>", None),
        ("<tool_call>{{ {'tool': f.name, 'input': f.arguments} | tojson }}</tool_call>", None),
        ("[TOOL_CALLS]{{ f.name }}({{ f.arguments | tojson }})", None),
        ("Action: {{ {'tool_name': f.name, 'parameters': f.arguments} | tojson }}", None),
        ("{# <tool_call><function=name> #}", None),
        (
            "<tool_call>{{ f.name }}{% for k, v in f.arguments | items %}<arg_key>{{ k }}</arg_key>"
            "<arg_value>{{ v | tojson }}</arg_value>{% endfor %}</tool_call>",
            None,
        ),
    ],
)
def test_a_format_is_detected_only_if_it_parses(encoder, call, name):
    calls = "{% for f in m.tool_calls | map(attribute='function') %}" + call + "{% endfor %}"
    template = (
        "{{ tools | tojson }}{% for m in messages + [] %}{{ m.role }}: {{ m.content }}"
        + calls
        + "{% endfor %}"
    )
    support = detect_tool_support(encoder(template))
    assert (support.format.name if support.can_parse else None) == name
