"""What `LLM` takes and returns. frontend/test_same_as_server.py compares its replies with the server's."""

import importlib.util
import subprocess
import sys
import threading

import pytest

from enginebox.runtime import LLM, EngineboxError, RequestError, SamplingParams

from support.hub import FakeHub
from support.tool_templates import TOOL_TEMPLATES

HI = [{"role": "user", "content": "Hi"}]
BYE = [{"role": "user", "content": "Bye now"}]
CLOCK = {"type": "function", "function": {"name": "clock"}}
SHORT = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True)
LONGER = SamplingParams(max_tokens=7, seed=1, n=2, ignore_eos=True)

# These tests also run on Python 3.8.
needs_grammars = pytest.mark.skipif(not importlib.util.find_spec("llguidance"), reason="needs llguidance")
needs_export = pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs the exporter")


@pytest.fixture(scope="module")
def llm(tiny_bundle):
    template = TOOL_TEMPLATES["mistral_listed"] + "{{ messages[0].mood }}"
    with LLM(bundle=tiny_bundle, threads=1, chat_template=template) as loaded:
        yield loaded


def prompt_of(llm, messages):
    return llm._frontend.decode(llm.chat(messages, SHORT).prompt_token_ids)


def test_each_prompt_can_have_its_own_params(llm):
    alone = [*llm.generate("The", params=SHORT), *llm.generate([[5, 6]], LONGER)]
    assert llm.generate(["The", [5, 6]], sampling_params=[SHORT, LONGER]) == alone
    assert [len(result.outputs[-1].token_ids) for result in alone] == [3, 7]


def test_a_list_of_conversations_gives_a_list_of_results(llm):
    assert llm.chat([HI, BYE], [SHORT, LONGER]) == [llm.chat(HI, SHORT), llm.chat(BYE, LONGER)]
    assert llm.chat([HI], sampling_params=SHORT) == [llm.chat(messages=HI, params=SHORT)]
    assert llm.chat([]) == []


def test_requests_without_a_seed_differ_and_the_engine_s_seed_repeats_them(tiny_bundle):
    def replies(**options):
        with LLM(tiny_bundle, threads=1, **options) as loaded:
            results = loaded.generate(["The", "The"], SamplingParams(max_tokens=12, ignore_eos=True))
        return [tuple(result.choices[0].token_ids) for result in results]

    seeded = replies(seed=1)
    assert replies(seed=1) == seeded
    assert len({*seeded, *replies(seed=2), *replies(), *replies()}) == 8


def test_a_stop_string_ends_the_work_too(llm):
    endless = {"temperature": 0, "ignore_eos": True}
    text = llm.generate("The", SamplingParams(max_tokens=1, **endless))[0].choices[0].text
    (choice,) = llm.generate("The", SamplingParams(stop=text, **endless))[0].choices
    assert choice.finish_reason == "stop" and not llm._engine.busy


def test_a_batch_with_one_bad_request_starts_nothing(llm):
    with pytest.raises(RequestError, match="2 conversations but 1 params"):
        llm.chat([HI, BYE], [SHORT])
    with pytest.raises(RequestError, match="context length"):
        llm.chat([HI, BYE], [SHORT, SamplingParams(max_tokens=999)])
    assert not llm._engine.busy


@needs_grammars
def test_text_is_all_that_the_model_wrote(llm):
    reply = "<think>Hm</think> Yes"
    (choice,) = llm.chat(HI, SamplingParams(structured_outputs={"choice": [reply]})).choices
    assert (choice.text, choice.reasoning, choice.content, choice.tool_calls) == (reply, "Hm", "Yes", [])


@needs_grammars
def test_a_keyword_that_is_not_enforced_is_logged_once_for_a_batch(llm, caplog):
    schema = {"const": [1], "uniqueItems": True}
    results = llm.generate(["a", "b"], SamplingParams(structured_outputs={"json": schema}))
    assert [result.text for result in results] == ["[1]", "[1]"]
    assert caplog.text.count("schema.uniqueItems") == 1


@needs_grammars
def test_an_echoed_prompt_is_not_parsed_as_the_reply(llm):
    params = SamplingParams(echo=True, structured_outputs={"choice": ["Yes"]})
    (choice,) = llm.chat(HI, params).choices
    assert choice.text.endswith("Hiassistant\nYes") and choice.content == "Yes"


@needs_grammars
def test_calls_go_back_as_they_came_or_as_transformers_writes_them(llm):
    reply = llm.chat(HI, SamplingParams(seed=0), tools=[CLOCK], tool_choice=CLOCK)
    (call,) = reply.choices[0].tool_calls
    as_dict = {"type": "function", "id": call.id, "function": {"name": "clock", "arguments": {}}}
    prompts = {
        prompt_of(llm, [*HI, {"role": "assistant", "tool_calls": [form]}, {"role": "tool", "content": "9"}])
        for form in (call, as_dict, {"name": "clock"})
    }
    assert len(prompts) == 1 and '[TOOL_CALLS][{"name": "clock", "arguments": {}}]' in prompts.pop()


def test_roles_and_keys_that_only_the_template_knows_reach_it(llm):
    prompt = prompt_of(llm, [{"role": "narrator", "content": "Hi", "mood": "calm"}])
    assert "<|turn|>narrator\nHi" in prompt and prompt.endswith("calm")


@pytest.mark.parametrize(
    ("messages", "options", "param"),
    [
        (["Hi"], {}, "messages[0]"),
        ([[]], {}, "messages"),
        ([{"content": "Hi"}], {}, "messages[0].role"),
        ([{"role": "user", "content": 5}], {}, "messages[0].content"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], {}, "messages[0].content[0].type"),
        ([{"role": "user", "content": [{"type": "image_pil"}]}], {}, "messages[0].content[0].image_pil"),
        (
            [{"role": "user", "content": [{"type": "image_url", "image_url": "data:,"}]}],
            {},
            "messages[0].content[0].image_url",
        ),
        (
            [{"role": "assistant", "tool_calls": [{"function": {}}]}],
            {},
            "messages[0].tool_calls[0].function.name",
        ),
        (HI, {"tools": [{"name": "clock"}]}, "tools[0].type"),
        (HI, {"tools": [{**CLOCK, "function": {"name": 'a"b'}}]}, "tools[0].function.name"),
        (
            HI,
            {"tools": [{**CLOCK, "function": {"name": "f", "parameters": []}}]},
            "tools[0].function.parameters",
        ),
        (HI, {"tools": [CLOCK], "tool_choice": "clock"}, "tool_choice"),
    ],
)
def test_bad_input_is_refused_by_name(llm, messages, options, param):
    with pytest.raises(RequestError) as refusal:
        llm.chat(messages, **options)
    assert refusal.value.param == param and str(refusal.value).startswith(param)


@needs_export
def test_a_hub_name_is_exported_once_and_gives_the_bundle_s_output(llm, tiny_llama, tmp_path, monkeypatch):
    with FakeHub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        hub.models["acme/tiny"] = {file.name: file.read_bytes() for file in tiny_llama.checkpoint.iterdir()}
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        try:
            for downloads_weights in (True, False):
                hub.downloads.clear()
                with LLM(model="acme/tiny", threads=1) as loaded:
                    assert loaded.generate("The", LONGER) == llm.generate("The", LONGER)
                assert ("model.safetensors" in hub.downloads) == downloads_weights
        finally:
            hub.shutdown()


@needs_export
def test_a_folder_that_holds_no_model_is_refused(tmp_path):
    with pytest.raises(EngineboxError, match=r"config\.json"):
        LLM(tmp_path)


def test_chat_loads_no_library_of_the_server_or_the_exporter(tiny_bundle):
    script = (
        "import sys; from enginebox.runtime import LLM, SamplingParams;"
        f"LLM(sys.argv[1], threads=1).chat({HI}, SamplingParams(max_tokens=1), tools=[{CLOCK}]);"
        "print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script, tiny_bundle], text=True).split())
    assert "onnxruntime" in loaded
    assert not loaded & {
        "pydantic",
        "fastapi",
        "starlette",
        "PIL",
        "transformers",
        "torch",
        "huggingface_hub",
    }
