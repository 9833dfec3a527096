"""Command lines and config files that were written for vLLM."""

import dataclasses
import json
import logging
import re
import shlex
from pathlib import Path

import pytest

from enginebox.cli.arguments import parse
from enginebox.cli.models.bundle_settings import check_task
from enginebox.cli.models.generation import generation_overrides
from enginebox.cli.models.starting import ModelSet
from enginebox.cli.models.targets import export_options
from enginebox.cli.settings.fields import SETTINGS, Settings
from enginebox.cli.settings.keys import find_key
from enginebox.cli.settings.vllm_flags import HONOURED_AS_THEY_ARE, OTHER_SPELLINGS, VLLM_FLAGS
from enginebox.runtime.errors import EngineboxError
from enginebox.runtime.frontend.markup import REASONING_PARSERS, TOOL_CALL_PARSERS

from support.command import serving

PAGE = Path(__file__).parents[3] / "docs/from-vllm.md"


def parsed(line):
    return parse(["serve", *shlex.split(line)])[1]


@pytest.fixture
def refusal(capsys):
    def refused(line):
        with pytest.raises(SystemExit, match="2"):
            parsed(line)
        return capsys.readouterr().err.partition("error: ")[2].splitlines()

    return refused


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "vllm.yaml").write_text(text)
        return f"--config {tmp_path / 'vllm.yaml'}"

    return write


def test_the_table_agrees_with_the_settings_and_the_manual():
    assert {name.replace("-", "_") for name in HONOURED_AS_THEY_ARE.split()} <= set(SETTINGS)
    assert not set(VLLM_FLAGS) & set(SETTINGS), "move it to HONOURED_AS_THEY_ARE"
    assert all(map(find_key, OTHER_SPELLINGS))
    page = PAGE.read_text()
    assert [name for name in re.findall(r"`--([a-z-]+)", page) if not find_key(name)] == ["config"]
    assert all(f"`{name}`" in page for name in [*TOOL_CALL_PARSERS, *REASONING_PARSERS])


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--dtype half --kv-cache-dtype fp8_e4m3", {"dtype": "float16", "kv_cache_dtype": "fp8"}),
        ("--max-model-len 32k --max-num-seqs 1K", {"max_model_len": 32000, "max_num_seqs": 1024}),
        ("--max-model-len 25.6k", {"max_model_len": 25600}),
        ("--max-model-len auto", {"max_model_len": -1}),
        ("--max-model-len -1 -q awq_marlin", {"max_model_len": -1, "quantization": "awq"}),
        ("--no-enable-log-requests --shutdown-timeout 5", {"disable_log_requests": True, "drain_timeout": 5}),
        ("""-sc '{"method": "ngram", "num_speculative_tokens": 4}'""", {"speculative_tokens": 4}),
        (
            "--spec-model org/small --spec-tokens 4",
            {"speculative_model": "org/small", "speculative_tokens": 4},
        ),
        ("--spec-model ngram --spec-tokens 4", {"speculative_tokens": 4}),
        ("--spec-model org/Small-EAGLE3 --spec-tokens 4", {}),
        ("--spec-method ngram --speculative_config.num_speculative_tokens=99", {"speculative_tokens": 15}),
        ("--limit-mm-per-prompt.image.count 0 --limit-mm-per-prompt.video 0", {"max_images": 0}),
        ("--structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        ("--logging-config.formatter json", {"log_format": "json"}),
        ("--runner pooling --convert embed", {"runner": "pooling", "task": "embed"}),
        (
            """--hf-overrides '{"a": {"b": 1}}' --hf-overrides.a.c_d False --rope-theta 1e6""",
            {"hf_overrides": {"a": {"b": 1, "c_d": False}, "rope_theta": 1e6}},
        ),
    ],
)
def test_honoured_flags(flags, expected):
    assert parsed(f"m {flags}") == Settings(model="m", **expected)


def test_each_accepted_flag_gets_one_line_and_a_loss_of_speed_gets_a_warning(caplog):
    caplog.set_level(logging.INFO)
    line = (
        "--trust-remote-code m -O3 -cc.pass_config.fuse=True -cc.mode 3 --cudagraph-capture-sizes 1 2 -pp 1 "
        "--no-enable-sleep-mode -ep --speculative-config.method mtp"
    )
    assert parsed(line) == Settings(model="m")
    levels = [(record.getMessage().split()[0], record.levelname) for record in caplog.records]
    quiet = ["--trust-remote-code", "-O", "-cc", "--cudagraph-capture-sizes", "-pp", "--no-enable-sleep-mode"]
    assert levels == [
        *((name, "INFO") for name in quiet),
        ("-ep", "WARNING"),
        ("--speculative-config", "WARNING"),
    ]


def test_all_problems_are_reported_at_once_and_no_secret_with_them(refusal, config):
    file = config("logprobs-mode: raw_logits\nblock-sise: 16\n")
    lines = refusal(
        f"m --no-such 3 --nor-this --kv-cache-dtype fp8_e5m2 --tool-call-parser pythonic -dp 2 {file} "
        "--hf-token s3cret --load-format dummy --attention-config.use_non_causal true --hf-overrides [1] "
        "--speculative-tokens 2 --spec-method ngram --spec-tokens 3"
    )
    expected = [
        "no flag --no-such",
        "no flag --nor-this",
        "--kv-cache-dtype .*not 'fp8_e5m2'",
        "--tool-call-parser .*not 'pythonic'",
        "--hf-overrides must be a JSON object",
        "-dp is refused.*Ray Serve",
        "--hf-token is refused.*HF_TOKEN",
        "--load-format is refused",
        "--attention-config is refused.*use_non_causal",
        "contradicts --speculative-tokens",
        "line 2: .*nearest is block-size",
        "line 1: logprobs-mode is refused",
    ]
    assert len(lines) == len(expected) and all(map(re.search, expected, lines)), lines
    assert "s3cret" not in str(lines)


def test_a_config_file_with_nested_values_loads_and_survives_the_trip_to_a_ray_replica(config):
    settings = parsed(
        config(
            "model: org/m\ntrust-remote-code: true\nenable-sleep-mode: false\nno-async-scheduling: true\n"
            "api-key: [0123, 'a,b']\nallowed-methods: ['*']\ncompilation-config: '{\"mode\": 3}'\n"
            "speculative-config:\n  method: ngram\nspeculative-config.num_speculative_tokens: 3\n"
            "default-chat-template-kwargs:\n  enable_thinking: false\n  name: '7'\n  stops: [1, 2.5]\n"
        )
    )
    assert settings == Settings(
        model="org/m",
        api_key=["0123", "a,b"],
        speculative_tokens=3,
        default_chat_template_kwargs={"enable_thinking": False, "name": "7", "stops": [1, 2.5]},
    )
    relayed = Settings(**json.loads(json.dumps(dataclasses.asdict(settings))))
    assert dataclasses.replace(relayed, models=()) == settings


def test_an_entry_of_models_takes_vllms_keys_unless_they_concern_the_whole_server(config):
    entries = (
        "models:\n- model: a\n  limit-mm-per-prompt: {image: 2}\n  tool-call-parser: hermes\n- model: b\n"
    )
    assert parsed(config(entries)).models[0] == {"model": "a", "max_images": 2, "tool_call_parser": "hermes"}
    with pytest.raises(EngineboxError, match="line 6: shutdown-timeout is for the whole server"):
        parsed(config(entries + "  shutdown-timeout: 5\n"))


@pytest.mark.parametrize(
    "line, keys",
    [
        ("--api-key a,b m", ["a,b"]),
        ("--api-key a m --model m", ["a"]),
        ("""--api-key '["a"]' m""", ['["a"]']),
        ("m --api-key old --api-key new", ["new"]),
        ("m --api-key a b", ["a", "b"]),
        ("--model m --api-key a b", ["a", "b"]),
        ("--api-key a b m", ["a", "b"]),
        ("m", ["theirs,too"]),
    ],
)
def test_api_keys(line, keys, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs,too\n")
    assert parsed(line) == Settings(model="m", api_key=keys)


def test_a_key_in_the_file_beats_vllms_variable_and_an_empty_list_opens_nothing(config, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert parsed("m " + config("api-key: ours")).api_key == ["ours"]
    with pytest.raises(EngineboxError, match="api-key is empty"):
        parsed("m " + config("api-key: []"))


def test_a_generation_config_replaces_the_models_and_overrides_go_on_top(tmp_path):
    assert generation_overrides(parsed("m")) == {}
    assert generation_overrides(parsed("m --generation-config vllm"))["top_p"] == 1
    (tmp_path / "generation_config.json").write_text('{"do_sample": false, "top_k": 5, "eos_token_id": 7}')
    values = generation_overrides(
        parsed(f"m --generation-config {tmp_path} --override-generation-config.top_k 9")
    )
    assert values.items() >= {"temperature": 0, "top_k": 9, "top_p": 1}.items()
    assert values["eos_token_id"] == [7]


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--override-generation-config.num_beams 2", "cannot set num_beams"),
        ("--override-generation-config.top_p 2", "override-generation-config, top_p must be"),
        ("--generation-config nowhere", "auto, vllm or a folder"),
        ("--root-path http://proxy/llm", "--root-path takes a path"),
        ("--max-model-len -2", "--max-model-len must be between"),
    ],
)
def test_wrong_values_are_refused_before_any_download(flags, expected):
    with pytest.raises(EngineboxError, match=expected):
        ModelSet(parsed(f"m {flags}"))


def test_a_model_is_held_to_the_task_that_was_named():
    check_task(parsed("m --runner pooling --task score"), "embed")
    assert export_options(parsed("m --convert embed --target cpu")).runner == "pooling"
    for flags, task in [("--convert embed", "generate"), ("--runner generate", "score")]:
        with pytest.raises(EngineboxError, match=f"the task of m is {task}"):
            check_task(parsed(f"m {flags}"), task)


def test_a_server_does_what_the_flags_say(tiny_bundle):
    flags = shlex.split(
        "--limit-mm-per-prompt.image 0 "
        "--api-key one two --root-path llm/ --max-model-len auto --kv-cache-tokens 64 "
        "--chat-template '{{ greeting }}' --default-chat-template-kwargs.greeting Hello "
        """--override-generation-config '{"temperature": 0, "max_new_tokens": 9, "presence_penalty": 2}'"""
    )
    with serving(tiny_bundle, *flags, headers={"x-api-key": "two"}) as server:
        for key, status in [("one", 200), ("one,two", 401)]:
            assert server.http.get("/llm/v1/models", headers={"x-api-key": key}).status_code == status
        assert server.http.get("/llm/health", headers={"x-api-key": ""}).status_code == 200
        assert server.http.get("/llm").headers["location"] == "/llm/"
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 64

        def prompt(**body):
            tokens = server.ok("/llm/tokenize", messages=[{"role": "user", "content": "?"}], **body)["tokens"]
            return server.ok("/detokenize", tokens=tokens)["prompt"].strip()

        assert (prompt(), prompt(chat_template_kwargs={"greeting": "Bye"})) == ("Hello", "Bye")

        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
        refused = server.post("/v1/chat/completions", messages=[{"role": "user", "content": [image]}])
        assert "the limit is 0" in refused.text

        by_default = server.ok("/v1/completions", prompt="Hi", ignore_eos=True)
        spelt_out = server.complete("Hi", ignore_eos=True, presence_penalty=2, max_tokens=30)
        assert by_default["choices"] == spelt_out["choices"]
        assert spelt_out["usage"]["completion_tokens"] == 9
        assert server.ok("/v1/responses", input="Hi")["presence_penalty"] == 2
        assert server.ok("/v1/responses", input="Hi", presence_penalty=0)["presence_penalty"] == 0
