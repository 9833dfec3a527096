"""Flags, variables and YAML."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from enginebox.cli.arguments import parse
from enginebox.cli.schema import schema, schema_text
from enginebox.cli.settings.fields import SETTINGS, Settings
from enginebox.cli.settings.sources import load_settings
from enginebox.export import export
from enginebox.export.options import ExportOptions
from enginebox.runtime.errors import EngineboxError
from enginebox.runtime.options import EngineOptions
from enginebox.server.options import ServerOptions

ROOT = Path(__file__).parents[3]


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        file = tmp_path / "deploy.yaml"
        file.write_bytes(text.encode(encoding))
        return file

    return write


def parsed(line):
    return parse(line.split())[1]


def test_a_vllm_users_flags_parse():
    settings = parsed(
        "serve --model org/a_b --tensor-parallel-size=1 --no-enable-prefix-caching --kv-cache-dtype=fp8 --seed=42 "
        "--disable-log-requests --download_dir D --max-model-len=8192 --max-num-batched-tokens=2048 "
        '--max_num-seqs=255 --gpu-memory-utilization=0.97 --api_key=a_b=c --allowed-origins ["http://a","http://b"]'
    )
    assert settings == Settings(
        model="org/a_b",
        tensor_parallel_size=1,
        enable_prefix_caching=False,
        kv_cache_dtype="fp8",
        seed=42,
        disable_log_requests=True,
        download_dir="D",
        max_model_len=8192,
        max_num_batched_tokens=2048,
        max_num_seqs=255,
        gpu_memory_utilization=0.97,
        api_key=["a_b=c"],
        allowed_origins=["http://a", "http://b"],
    )
    assert "a_b=c" not in repr(settings)


def test_a_flag_beats_a_variable_which_beats_the_file(config, monkeypatch):
    file = config("model: org/file\nport: 1\nseed: 1\nthreads: 1\nenforce-eager: true\n")
    for name, value in {"PORT": "2", "SEED": "2", "THREADS": "", "SERVED_MODEL_NAME": "a, b"}.items():
        monkeypatch.setenv(f"ENGINEBOX_{name}", value)
    expected = Settings(model="org/flag", port=8000, seed=2, threads=1, served_model_name=["a", "b"])
    assert parsed(f"serve org/flag --config {file} --port 8000 --no-enforce-eager") == expected
    monkeypatch.setenv("ENGINEBOX_CONFIG", str(file))
    assert parsed("serve").model == "org/file"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_files_as_people_save_them(config, encoding, ending):
    lines = [
        "---",
        "# größe",
        'max_model-len: "128"',
        "gpu-memory-utilization: '0.5'  ",
        "api_key: 0123",
        "revision: 1.10",
        "no-enable-prefix-caching: yes",
        "disable_log_requests: 'True'",
        "seed:",
        "served-model-name:",
        "  - é",
        "  - 7",
    ]
    assert load_settings(config(ending.join(lines), encoding)) == Settings(
        max_model_len=128,
        gpu_memory_utilization=0.5,
        api_key=["0123"],
        revision="1.10",
        enable_prefix_caching=False,
        disable_log_requests=True,
        served_model_name=["é", "7"],
    )


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "---\n"])
def test_an_empty_file_sets_nothing(config, text):
    assert load_settings(config(text)) == Settings()


def test_paths_are_relative_to_the_file_and_hub_names_are_kept(config, tmp_path):
    (tmp_path / "org/local").mkdir(parents=True)
    settings = load_settings(
        config("model: org/local\ntokenizer: org/hub\nssl-keyfile: key\nchat-template: t.jinja")
    )
    assert (settings.model, settings.tokenizer) == (str(tmp_path / "org/local"), "org/hub")
    assert (settings.ssl_keyfile, settings.chat_template) == (
        str(tmp_path / "key"),
        str(tmp_path / "t.jinja"),
    )

    template = "{{ messages }}" + "x" * 5000 + "\n"
    settings = load_settings(config(f"model: ./absent\nchat-template: |\n  {template}"))
    assert (settings.model, settings.chat_template) == (str(tmp_path / "absent"), template)


def test_one_file_serves_export_and_serve(config, tmp_path):
    file = config("model: org/a\nquantize: int8\noutput: out\nverify: true\nport: 1\n")
    shared = {"model": "org/a", "quantize": "int8"}
    assert parsed(f"export --config {file}") == Settings(**shared, output=str(tmp_path / "out"), verify=True)
    assert parsed(f"serve --config {file}") == Settings(**shared, port=1)


@pytest.mark.parametrize(
    "text, expected",
    [
        ("port: 1\nmax_modle_len: 2", "line 2: .*max_modle_len.*nearest is max_model_len"),
        ("--api-key: a", "line 1: .*nearest is api-key"),
        ("PORT: 1", "nearest is port"),
        ("max-model-len: 1\n\nmax_model_len: 2", "line 3: max_model_len is set already, on line 1"),
        ("enable-prefix-caching: no\nno-enable-prefix-caching: no", "line 2: .*set already"),
        ("\nport: eighty", "line 2: port must be a whole number"),
        ("port: 80.5", "whole number"),
        ("port: true", "whole number"),
        ("step-timeout: nan", "must be a number"),
        ("port: [1]", "not a list"),
        ("enforce-eager: maybe", "true or false"),
        ("dtype: half16", "one of auto, float32"),
        ("api-key: ''", "api-key is empty"),
        ('host: "a\\0"', "NUL"),
        ("model:\n  name: a", "line 1: model cannot be nested"),
        ("chat-template: {{ a }}", "in quotes"),
        ("[a]: 1", "name of a setting"),
        ("- port", "key: value"),
        ("port:1", "key: value"),
        ("port: 1\n\tseed: 2", "line 2: this is not valid YAML"),
        ("port: 1\n---\nseed: 2", "single document"),
        ("port: !!python/object/apply:os.getpid []", "not a list"),
        pytest.param("port: " + "[" * 1000, "nested too deeply", id="deep"),
    ],
)
def test_a_wrong_file_is_refused_with_its_line(config, text, expected):
    with pytest.raises(EngineboxError, match=f"deploy.yaml.*{expected}"):
        load_settings(config(text))


def test_an_unreadable_file_is_refused_without_quoting_it(config, tmp_path):
    with pytest.raises(EngineboxError, match="Cannot read"):
        load_settings(tmp_path / "absent.yaml")
    with pytest.raises(EngineboxError, match="UTF-8"):
        load_settings(config("model: é", "latin-1"))
    with pytest.raises(EngineboxError) as refusal:
        load_settings(config('api-key: "s3cret'))
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    "name, value, expected",
    [("APIKEY", "a", "nearest is ENGINEBOX_API_KEY"), ("PORT", "x", "ENGINEBOX_PORT must be")],
)
def test_a_wrong_variable_is_refused(monkeypatch, name, value, expected):
    monkeypatch.setenv(f"ENGINEBOX_{name}", value)
    with pytest.raises(EngineboxError, match=expected):
        load_settings()


def test_kubernetes_service_variables_are_ignored_and_other_strangers_reported(monkeypatch, caplog):
    links = {"PORT": "tcp://a:80", "SERVICE_HOST": "a", "SERVICE_PORT_HTTP": "80", "PORT_80_TCP_PORT": "80"}
    for name, value in {**links, "GPU_PORT": "tcp://b:80", "TEAM": "blue"}.items():
        monkeypatch.setenv(f"ENGINEBOX_{name}", value)
    assert load_settings() == Settings()
    assert [message.split()[0] for message in caplog.messages] == ["ENGINEBOX_TEAM"]


@pytest.mark.parametrize(
    "line, expected",
    [
        ("serve", "name a MODEL"),
        ("serve a --model b", "two models"),
        ("serve a --max-modle-len 5", "nearest is --max-model-len"),
        ("serve a --port eighty", "--port must be a whole number"),
        ("serve a --api-key=", "--api-key is empty"),
        ("export a --port 1", "no flag --port"),
    ],
)
def test_a_wrong_command_line_is_refused(line, expected, capsys):
    with pytest.raises(SystemExit, match="2"):
        parsed(line)
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize("file", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda file: file.name)
def test_the_worked_files_load_and_fit_the_schema(file):
    assert load_settings(file).engine_options().max_model_len
    jsonschema.validate(yaml.safe_load(file.read_text()), schema())


def test_the_schema_is_current_and_marks_what_is_refused():
    saved = (ROOT / "configs/enginebox.schema.json").read_text()
    assert saved == schema_text(), "run: python -m enginebox.cli.schema > configs/enginebox.schema.json"
    validator = jsonschema.Draft7Validator(json.loads(saved))
    assert validator.is_valid({"max_model_len": "128", "port": 1, "served-model-name": ["a"], "seed": None})
    for wrong in (
        {"max_modle_len": 1},
        {"max_model_len": "many"},
        {"dtype": "half16"},
        {"enforce-eager": "maybe"},
    ):
        assert not validator.is_valid(wrong)


def test_every_setting_is_documented():
    manual = (ROOT / "docs/configuration.md").read_text()
    assert set(re.findall(r"^\| `([a-z-]+)` \|", manual, re.MULTILINE)) == {
        name.replace("_", "-") for name in SETTINGS
    }


def test_each_package_gets_its_own_settings_and_checks_them():
    settings = parsed("serve a --dtype float16 --api-key s3cret --seed 3 --step-timeout 0")
    assert settings.options(EngineOptions, step_timeout=5) == EngineOptions(seed=3, step_timeout=5)
    resolved = {"target": "cpu", "tensor_parallel_size": 1}
    assert settings.options(ExportOptions, **resolved) == ExportOptions(dtype="float16")
    with pytest.raises(EngineboxError, match="--step-timeout must be above 0"):
        settings.engine_options()
    server = settings.options(ServerOptions, names=["a"])
    assert server == ServerOptions(names=["a"], api_key=["s3cret"])
    assert "s3cret" not in repr(server)


def test_the_export_function_takes_every_export_option_with_the_same_default():
    defaults = {name: parameter.default for name, parameter in inspect.signature(export).parameters.items()}
    assert dataclasses.asdict(ExportOptions()).items() <= defaults.items()
