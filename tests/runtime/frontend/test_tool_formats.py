"""Each format from the chat template to the reply: detection, grammar, parsing and the history."""

import functools
from typing import Any, Literal

import jsonschema
import pydantic
import pytest

from enginebox.runtime import RequestError, SamplingParams
from enginebox.runtime.frontend.tool_formats.detection import FORMATS

from support.scripted_chat import ScriptedChat, with_markers_as_tokens
from support.tool_templates import TEMPLATES_BY_FORMAT

BY_NAME = {each.name: each for each in FORMATS}
ASK = {"role": "user", "content": "Go."}
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"

every_format = pytest.mark.parametrize("name", TEMPLATES_BY_FORMAT)
either_vocabulary = pytest.mark.parametrize("control", [False, True], ids=["text", "control"])


class Place(pydantic.BaseModel):
    port: str = pydantic.Field(min_length=1, max_length=3)
    near: "Place | None" = None


class Trip(pydantic.BaseModel):
    code: str
    line: int = pydantic.Field(ge=0, le=99)
    tag: Literal["007", "true", 8] = 8
    note: str | None = None
    day: str = pydantic.Field("a1", pattern=r"^[a-c]\d$")
    stops: list[Place] = pydantic.Field([], max_length=2)
    sure: bool = True
    counts: dict[str, Literal[1, 2]] = {}


def tool(parameters=None, strict=False, name="plan"):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def taking(**properties):
    return tool({"type": "object", "properties": properties})


TRIP = Trip.model_json_schema()
GOOD = {
    "code": '\n  if a < "b":\\n\n\tgo() \n',
    "line": 7,
    "note": "7 ø",
    "stops": [{"port": "1"}],
    "sure": False,
}


@pytest.fixture(scope="module")
def chat(tiny_bundle, tmp_path_factory):
    bundle = functools.cache(
        functools.partial(with_markers_as_tokens, tiny_bundle, tmp_path_factory.mktemp("v"))
    )
    return functools.cache(
        lambda name, control=True: ScriptedChat(bundle(control), TEMPLATES_BY_FORMAT.get(name, name))
    )


@every_format
@either_vocabulary
@pytest.mark.parametrize(("choice", "strict"), [("auto", False), ("auto", True), ("required", False)])
def test_a_call_as_the_model_was_taught_is_allowed_and_read(chat, name, control, choice, strict):
    call = BY_NAME[name].write_call("plan", GOOD)
    reply = chat(name, control).says(call, tools=[tool(TRIP, strict)], choice=choice)
    assert (reply.content, reply.calls, reply.finish_reason) == ("", [("plan", GOOD)], "tool_calls")


@every_format
@either_vocabulary
def test_a_strict_tool_holds_a_call_to_its_schema_and_leaves_text_free(chat, name, control):
    says = functools.partial(chat(name, control).says, tools=[tool(TRIP, True), tool(name="free")])
    write = BY_NAME[name].write_call
    header = "<|channel|>final<|message|>" if name == "Harmony" else ""
    assert says(header + "a < b").content == "a < b"
    assert says(write("free", {"a": [1, {"b": "c"}]})).calls == [("free", {"a": [1, {"b": "c"}]})]
    for wrong in (
        {"line": 7},
        {**GOOD, "line": 100},
        {**GOOD, "stops": [{"port": "long"}]},
        {**GOOD, "x": 1},
    ):
        assert says(write("plan", wrong)) is None


@every_format
@either_vocabulary
def test_whatever_the_grammar_allows_is_read_as_calls_that_fit_the_schema(chat, name, control):
    request = {"tools": [tool(TRIP), tool(name="none")], "choice": "required"}
    replies = list(chat(name, control).random_replies(12, **request))
    for reply in replies:
        assert reply.calls and not reply.content and reply.finish_reason == "tool_calls", reply.text
        for called, arguments in reply.calls:
            jsonschema.validate(arguments, TRIP if called == "plan" else {"const": {}})
    assert {called for reply in replies for called, _ in reply.calls} == {"plan", "none"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "a</parameter>b</function>", "a</parameter>b</function>"),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"$ref": "#/properties/other"}, "1", "1"),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({"anyOf": [{"$ref": "#/properties/a"}] * 2}, "x", "x"),
        ({}, '{"b": 1}', {"b": 1}),
        ({"type": 5, "enum": 5}, "1", 1),
    ],
)
def test_a_tagged_value_takes_the_type_of_its_schema(chat, schema, text, value):
    call = BY_NAME["Qwen XML"].write_call("plan", {"a": text})
    reply = chat("Qwen XML").says(call, tools=[taking(a=schema, other={"type": "string"})])
    assert reply.calls == [("plan", {"a": value})]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("Qwen XML", "So:\n<function=plan>\n</function>\n</tool_call>", ("", "So:", [{}])),
        ("Qwen XML", "Write <function=other> so.", ("", "Write <function=other> so.", [])),
        (
            "Qwen XML",
            "<tool_call><function=plan><parameter=a>1\n</function>\n</tool_call>",
            ("", "", [{"a": 1}]),
        ),
        ("Qwen XML", "<think>Hm<tool_call>\n<function=plan>\n</function>", ("Hm", "", [{}])),
        (
            "GLM",
            "\n<think>Hm</think>\n<tool_call>plan</tool_call><tool_call>plan\n</tool_call>",
            ("Hm", "", [{}, {}]),
        ),
        ("GLM", "Use <tool_call> tags, so.", ("", "Use <tool_call> tags, so.", [])),
        ("Gemma 4", "<|channel>thought\nHm\n<channel|>Yes", ("Hm", "Yes", [])),
        (
            "Gemma 4",
            '<|tool_call>call:plan{a b:None,<|"|>c<|"|>:[x y,1e3]}',
            ("", "", [{"a b": None, "c": ["x y", 1e3]}]),
        ),
        (
            "Granite",
            '<tool_call>[{"arguments": {"a": 1}, "name": "plan"}, {"name": "plan"}]',
            ("", "", [{"a": 1}, {}]),
        ),
        ("Granite", "<think>Hm</think><response>Yes</response>", ("Hm", "Yes", [])),
        ("Granite", "<response>Yes</response>", ("", "<response>Yes</response>", [])),
        ("Harmony", THOUGHT + "<|channel|>final<|message|> Yes\n", ("Hm.", " Yes\n", [])),
        ("Harmony", THOUGHT + " to=functions.plan<|channel|>commentary json<|message|>{}", ("Hm.", "", [{}])),
        ("Harmony", THOUGHT + "<|channel|>analysis to=python code<|message|>1+1", ("Hm.\n1+1", "", [])),
        ("Harmony", THOUGHT + "<|channel|>fin", ("Hm.", "", [])),
        (
            "Harmony",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>analysis to=plan<|message|>{}",
            ("", "Wait.", [{}]),
        ),
        ("Harmony", "today", ("", "today", [])),
    ],
)
def test_replies_as_models_really_write_them(chat, name, text, expected):
    reply = chat(name, name != "Granite").says(text, tools=[tool()])
    assert (reply.reasoning, reply.content, [arguments for _, arguments in reply.calls]) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Qwen XML", "<function=plan>\n</function>"),
        ("Granite", '<tool_call>[{"name": "plan", "arguments": {}}]'),
    ],
)
def test_an_opener_that_was_not_taught_does_not_escape_a_strict_tool(chat, name, text):
    assert chat(name, False).says(text, tools=[tool(TRIP, True)]) is None


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("Hermes", "<think>Hm.</think>"),
        ("Gemma 4", "<|channel>thought\nHm.<channel|>"),
        ("Harmony", THOUGHT + "<|channel|>final <|constrain|>json<|message|>"),
    ],
)
@either_vocabulary
def test_a_schema_applies_after_the_reasoning_whose_tokens_are_counted(chat, name, before, control):
    model = chat(name, control)
    reply = model.says(before + "17", schema={"type": "integer"})
    thought = before.partition("<|start|>")[0]
    assert (reply.reasoning, reply.content) == ("Hm.", "17")
    assert reply.reasoning_tokens == len(model.tokenizer.encode(thought, False))
    assert model.says(before + "x", schema={"type": "integer"}) is None


def test_harmony_s_grammar_may_cover_the_whole_reply_or_continue_an_answer(chat):
    whole = "<|channel|>final<|message|>Yes"
    model = chat("Harmony", False)
    assert model.says(whole, params=SamplingParams(structured_outputs={"choice": [whole]})).content == "Yes"
    begun = [ASK, {"role": "assistant", "content": "It is "}]
    reply = model.says("7", messages=begun, continue_final_message=True, schema={"type": "integer"})
    assert (reply.content, reply.reasoning_tokens) == ("7", 0)


def test_a_call_s_stop_marker_ends_the_reply_even_if_it_is_no_eos(chat):
    model = chat("Harmony")
    assert model.tokenizer.control_token_id("<|call|>") in model.ask(tools=[tool()]).job.stop_token_ids


def called(*arguments, **more):
    calls = [
        {"id": str(at), "function": {"name": "plan", "arguments": each}} for at, each in enumerate(arguments)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "done" + call["id"]} for call in calls]
    return [ASK, {"role": "assistant", "tool_calls": calls, **more}, *results]


@every_format
def test_past_calls_reach_the_prompt_even_if_one_was_cut_off(chat, name):
    prompt = chat(name).prompt(called('{"a": 71}', '{"cut": "of'), [tool()])
    assert all(text in prompt for text in ("71", "cut", "done0", "done1"))


def test_granite_s_past_calls_are_one_list_after_a_real_control_token(chat):
    model = chat("Granite")
    prompt = model.ask(called("{}", "{}"), [tool()]).job.prompt
    assert prompt.count(model.tokenizer.control_token_id("<|tool_call|>")) == 2  # one is in the instructions
    assert '{}}, {"name"' in model.tokenizer.decode(prompt)


def test_harmony_s_history_loses_no_instruction_and_no_text(chat):
    rules = [{"role": "system", "content": "One."}, {"role": "developer", "content": "Two."}]
    prompt = chat("Harmony").prompt([*rules, *called("{}", "{}", content="Wait.", reasoning="Hm.")], [tool()])
    assert "One.\n\nTwo." in prompt and prompt.count("Hm.\n\nWait.") == 1


def test_gemma_s_text_before_a_call_does_not_close_the_turn_that_it_is_still_in(chat):
    fields = "{% for m in messages %}({{ m.reasoning_content }}/{{ m.content }}){% endfor %}"
    model, loop = (
        chat(TEMPLATES_BY_FORMAT["Gemma 4"] + fields),
        called("{}", content="Wait.", reasoning="Hm."),
    )
    assert "(Hm.\n\nWait./)" in model.prompt(loop, [tool()])
    assert "(Hm./Wait.)" in model.prompt([*loop, ASK], [tool()])


@pytest.mark.parametrize(
    ("role", "in_part", "in_message", "words"),
    [
        ("user", {}, {}, "only a system or assistant message"),
        ("system", {}, {}, "only Mistral's reasoning models"),
        ("assistant", {"closed": False}, {}, "closed must be true"),
        ("assistant", {}, {"reasoning": "So."}, "has reasoning too"),
    ],
)
def test_a_thinking_part_that_cannot_be_honoured_is_refused(chat, role, in_part, in_message, words):
    message = {"role": role, "content": [{"type": "thinking", "thinking": "Hm.", **in_part}], **in_message}
    with pytest.raises(RequestError, match=rf"messages\[0\]\.content\[0\].*{words}"):
        chat("Harmony").prompt([message, ASK])


def test_reasoning_effort_reaches_the_template(chat):
    model = chat("{{ reasoning_effort }} {{ enable_thinking }};")
    assert model.prompt() == " ;"
    assert model.prompt(reasoning_effort="high") == "high True;"
    assert model.prompt(reasoning_effort="none") == "none False;"
    assert (
        model.prompt(reasoning_effort="low", chat_template_kwargs={"enable_thinking": False}) == "low False;"
    )
    granite = chat(TEMPLATES_BY_FORMAT["Granite"] + "{{ thinking }}")
    assert granite.prompt(reasoning_effort="high").endswith("True")
    assert "Effort: low" in chat("Harmony").prompt(reasoning_effort="low")
    with pytest.raises(RequestError, match="only low, medium, high"):
        chat("Harmony").prompt(reasoning_effort="none")


def test_a_schema_that_tags_cannot_enforce_is_named(chat):
    either: dict[str, Any] = {"type": "object", "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    with pytest.raises(RequestError, match=r"tools\.plan\.anyOf cannot be enforced"):
        chat("GLM").ask(tools=[tool(either, strict=True)])
    assert chat("GLM").ask(tools=[tool(either)], choice="required").unenforced == ["tools.plan.anyOf"]
    assert chat("Gemma 4").says('<|tool_call>call:plan{"b": 1}<tool_call|>', tools=[tool(either, True)]).calls
