"""Host memory and disk are checked before the download and before the build."""

import importlib.util
import json
import os
import shutil
import threading
from types import SimpleNamespace

import pytest

from enginebox.export import export, room
from enginebox.export.checkpoint.hub import Download
from enginebox.runtime import EngineboxError
from enginebox.runtime.util import machine

from support import gpus
from support.command import assert_refused, run
from support.hub import FakeHub
from support.machine_kinds import needs_extra

GIB = 1 << 30
# 30 TiB of weights, for which no machine has the memory.
HUGE = {
    "model_type": "llama",
    "hidden_size": 65536,
    "intermediate_size": 1 << 21,
    "num_hidden_layers": 40,
    "head_dim": 128,
}


@pytest.fixture
def host(monkeypatch):
    def describe(memory=100, available=100, disk=100):
        monkeypatch.setattr(machine, "usable_memory_and_swap", lambda: memory * GIB)
        monkeypatch.setattr(machine, "available_memory", lambda: available * GIB)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 40, free=disk * GIB))

    return describe


def test_too_little_memory_is_refused_and_a_tight_fit_is_warned_of(host, tmp_path, caplog):
    host(memory=16)
    with pytest.raises(
        EngineboxError, match=r"16\.0 GiB of weights.* 25\.0 GiB.*may use 16\.0 GiB.*add swap"
    ):
        room.check_room_to_build([16 * GIB], tmp_path / "bundle", keeps_graph=True)
    host(memory=32, available=30)
    room.check_room_to_build([16 * GIB], tmp_path / "bundle", keeps_graph=True)
    assert not caplog.text
    host(memory=24, available=20)
    room.check_room_to_build([16 * GIB], tmp_path / "bundle", keeps_graph=True)
    assert "20.0 GiB is available" in caplog.text


@pytest.mark.parametrize(
    ("free", "keeps_graph", "download", "refusal"),
    [
        (20, True, 0, None),
        (15, True, 0, r"bundle in .* about 20\.0 GiB.*15\.0 GiB free.*ENGINEBOX_CACHE"),
        (15, False, 0, None),
        (25, True, 10, r"about 20\.0 GiB, the download 10\.0 GiB.*25\.0 GiB free"),
        (30, True, 10, None),
        (5, True, 10, r"download to .* 10\.0 GiB.*5\.0 GiB free.*--download-dir"),
    ],
)
def test_the_bundle_and_the_download_must_fit_their_disk_together(
    host, tmp_path, free, keeps_graph, download, refusal
):
    host(disk=free)
    coming = Download(tmp_path / "hub", download * GIB) if download else None
    arguments = [10 * GIB], tmp_path / "new/folders/bundle", keeps_graph, coming
    if refusal:
        with pytest.raises(EngineboxError, match=refusal):
            room.check_room_to_build(*arguments)
    else:
        room.check_room_to_build(*arguments)


def test_what_a_killed_export_left_does_not_count_against_the_next(monkeypatch, tmp_path):
    left = tmp_path / ".bundle.partial-0000"
    left.mkdir()
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(total=GIB, free=0 if left.exists() else GIB)
    )
    room.check_room_to_build([1000], tmp_path / "bundle", keeps_graph=True)
    assert not left.exists()


@pytest.mark.parametrize(
    ("membership", "files", "memory", "with_swap"),
    [
        ("0::/", {"memory.max": 5000, "memory.swap.max": 0}, 5000, 5000),
        ("0::/", {"memory.max": 5000, "memory.swap.max": "max"}, 5000, 7048),
        (
            "0::/jobs/7/step",
            {"jobs/7/memory.max": 3000, "jobs/7/step/memory.max": "max", "jobs/8/memory.max": 1},
            3000,
            5048,
        ),
        (
            "5:cpu:/other\n4:memory:/job",
            {"memory/job/memory.limit_in_bytes": 3000, "memory/job/memory.memsw.limit_in_bytes": 4000},
            3000,
            4000,
        ),
        ("4:memory:/docker/as-the-host-sees-it", {"memory/memory.limit_in_bytes": 3000}, 3000, 5048),
    ],
)
def test_the_limits_of_every_enclosing_cgroup_count(tmp_path, membership, files, memory, with_swap):
    for name, content in {"self/cgroup": membership, "meminfo": "SwapTotal: 2 kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert machine.usable_memory(tmp_path, tmp_path) == memory
    assert machine.usable_memory_and_swap(tmp_path, tmp_path) == with_swap


@pytest.fixture
def huge(tmp_path_factory, tmp_path):
    """A checkpoint on a machine with a GPU."""
    (tmp_path / "config.json").write_text(json.dumps(HUGE))
    (tmp_path / "model.safetensors").write_bytes(b"never read")
    with gpus.machine(tmp_path_factory):
        yield tmp_path


@needs_extra
def test_a_checkpoint_that_cannot_be_built_is_refused_before_its_weights_are_read(huge):
    with pytest.raises(EngineboxError, match="of host memory"):
        export(huge, huge / "bundle", target="tensorrt")


@needs_extra
def test_experts_need_the_disk_once_and_no_memory(huge, host):
    (huge / "config.json").write_text(json.dumps({"model_type": "mixtral"}))
    host(memory=8, available=8, disk=80)
    with pytest.raises(EngineboxError, match=r"bundle in .* about 90\.0 GiB"):
        export(huge, huge / "bundle", target="tensorrt")


@needs_extra
@pytest.mark.parametrize(
    ("command", "words"),
    [("export -o bundle", ["of host memory", "--quantize"]), ("serve --port 0", ["does not fit this GPU"])],
)
def test_a_hub_model_that_cannot_be_built_is_refused_before_the_download(huge, monkeypatch, command, words):
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    with FakeHub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        hub.models["harbour/huge"] = {file.name: file.read_bytes() for file in huge.iterdir()}
        environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(huge / "home"), "no_proxy": "127.0.0.1"}
        result = run(*command.split(), "harbour/huge", env=environment, cwd=huge)
        hub.shutdown()
    assert_refused(result, *words)
    assert hub.downloads == ["config.json"]


@pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="needs the tensorrt-rtx extra")
def test_a_disk_that_fills_under_the_real_builder_is_reported_as_that(tiny_llama, tmp_path):
    from support import rtx
    from support.graphs import write_tensorrt_graph

    graph = write_tensorrt_graph(tiny_llama.checkpoint, tmp_path / "gpu")
    graph.with_name("model.plan").symlink_to("/dev/full")
    with rtx.builder(tmp_path) as build, pytest.raises(OSError, match="No space left"):
        build(graph, "sm120")
