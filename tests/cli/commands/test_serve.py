"""`enginebox serve`: its cache, and what it refuses to start with."""

import contextlib
import os
import shutil
import socket
from pathlib import Path

import pytest

from enginebox.cli.arguments import parse
from enginebox.cli.commands import serve as serve_command
from enginebox.cli.models.bundles import runnable_bundle
from enginebox.cli.settings.fields import Settings
from enginebox.runtime.bundle.bundle import Bundle
from enginebox.runtime.errors import EngineboxError

from support.command import COMMAND_WITHOUT_TORCH, Server, assert_refused, run, serving, started

# Kills the export when the bundle is written and all but renamed.
KILLED_AT_THE_LAST_MOMENT = """
import os, signal
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def bundles(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINEBOX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/bundles"


def folders_in(folder):
    return [path for path in folder.iterdir() if path.is_dir()]


def test_after_a_killed_export_servers_that_start_together_export_once(tiny_llama, bundles, tmp_path):
    arguments = ("serve", tiny_llama.checkpoint, "--target", "cpu", "--port", 0, "--served-model-name", "m")
    (tmp_path / "sitecustomize.py").write_text(KILLED_AT_THE_LAST_MOMENT)
    assert_refused(run(*arguments, env={"PYTHONPATH": str(tmp_path)}, timeout=60), "The export was killed")
    (left,) = folders_in(bundles)
    assert ".partial-" in left.name

    with contextlib.ExitStack() as stack:
        runs = [stack.enter_context(started(*arguments, command=COMMAND_WITHOUT_TORCH)) for _ in range(2)]
        servers = [Server(*each) for each in runs]
        first, second = (server.complete([5, 6], max_tokens=8)["choices"] for server in servers)
        assert first == second
        for server in servers:  # onnx is among the libraries that export needs and serving does not
            assert "onnx_cpp2py" not in Path(f"/proc/{server.process.pid}/maps").read_text()
        assert sum("Cached the bundle" in server.log for server in servers) == 1
    (made,) = folders_in(bundles)
    assert Bundle.open(made).manifest.target == "cpu"


def test_the_cache_is_keyed_by_content_and_options_and_mends_itself(tiny_llama, bundles, tmp_path):
    checkpoint = shutil.copytree(tiny_llama.checkpoint, tmp_path / "checkpoint")

    def weights(**options):
        return (
            runnable_bundle(Settings(model=str(checkpoint), target="cpu", **options)).path / "model.weights"
        )

    first = weights()
    made = first.stat()
    os.utime(checkpoint / "model.safetensors")
    assert weights().stat().st_mtime_ns == made.st_mtime_ns
    assert weights(dtype="bfloat16") != first

    os.truncate(first, 10)
    assert weights() == first and first.stat().st_size == made.st_size

    with (checkpoint / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    assert weights() != first


def test_the_cache_s_key_covers_every_file_that_shapes_the_bundle(tiny_llama, tmp_path, monkeypatch):
    checkpoint = shutil.copytree(tiny_llama.checkpoint, tmp_path / "checkpoint")
    exporter = tmp_path / "exporter"
    (exporter / "graph").mkdir(parents=True)
    monkeypatch.setattr("enginebox.export.__file__", str(exporter / "__init__.py"))
    keys = []

    def note_key(name, key, make):
        keys.append(repr(key))
        return Bundle.read(tiny_llama.bundle)

    monkeypatch.setattr("enginebox.cli.models.bundles.cached_bundle", note_key)
    settings = Settings(model=str(checkpoint), target="cpu")
    runnable_bundle(settings)
    small_files = [file for file in checkpoint.iterdir() if file.suffix != ".safetensors"]
    for file in [*small_files, exporter / "graph/decoder.py"]:
        with file.open("a") as opened:
            opened.write("\n")
        runnable_bundle(settings)
        assert keys[-1] != keys[-2], file.name


def test_a_yaml_file_runs_a_server_without_heavy_libraries(tiny_bundle, tmp_path):
    shutil.copytree(tiny_bundle, tmp_path / "bundle")
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    (tmp_path / "deploy.yaml").write_text(
        "model: bundle\nmax-model-len: 64\nchat-template: chat.jinja\nallow-control-tokens: true\n"
    )
    with serving("--config", tmp_path / "deploy.yaml", env={"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 64
        assert server.chat("<|turn|>", max_tokens=1)["usage"]["prompt_tokens"] == 1
        imported = {line.rpartition("|")[2].strip() for line in server.log.splitlines()}
    assert "fastapi" in imported and not imported & {"torch", "transformers", "onnx", "huggingface_hub"}


@pytest.mark.parametrize("name", ["model.weights", "model.onnx", "tokenizer.json", "manifest.json"])
@pytest.mark.parametrize("damage", ["cut", "changed", "missing"])
def test_a_damaged_bundle_is_refused_by_file_name(tiny_bundle, tmp_path, name, damage):
    file = shutil.copytree(tiny_bundle, tmp_path / "bundle") / name
    content = file.read_bytes()
    file.unlink()
    if damage != "missing":
        file.write_bytes(content[:-9] if damage == "cut" else bytes([content[0] ^ 1]) + content[1:])
    with pytest.raises(EngineboxError, match=name):
        runnable_bundle(Settings(model=str(file.parent)))


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--port 70000", "--port"),
        ("--max-num-seqs 0", "--max-num-seqs"),
        ("--max-queued-requests -1", "--max-queued-requests"),
        ("--client-timeout 0", "--client-timeout"),
        ("--api-key clé", "ASCII"),
        ("--allowed-origins https://a.example/", "no path"),
        ("--ssl-certfile absent.pem", "absent.pem"),
        ("--chat-template absent.jinja", "absent.jinja"),
        ("--chat-template {%if", "line 1"),
        ("--max-model-len 100000", "256 positions"),
        ("--quantize int8", "cannot be applied"),
        ("--dtype bfloat16", "cannot be applied"),
        ("--revision v2", "cannot be applied"),
        ("--tokenizer acme/other", "cannot be applied"),
        ("-tp 2", "exported with size 1"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_way_out(tiny_bundle, monkeypatch, flags, expected):
    # A setting that got through would otherwise leave this test serving for ever.
    monkeypatch.setattr("enginebox.server.serve._serve_http", lambda *_: pytest.fail("the server started"))
    _, settings = parse(["serve", str(tiny_bundle), "--port", "0", *flags.split()])
    with pytest.raises(EngineboxError, match=expected):
        serve_command.run(settings)


def test_a_taken_port_is_reported_before_any_export(tiny_llama, bundles):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(run("serve", tiny_llama.checkpoint, "--port", taken.getsockname()[1]), "--port")
    assert not bundles.exists()
