"""Downloading, from a stand-in for the hub."""

import json
import multiprocessing
import os
import resource
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from enginebox.cli.models.bundles import runnable_bundle
from enginebox.cli.models.forecast import describe_model
from enginebox.cli.settings.fields import Settings
from enginebox.export import export
from enginebox.export.checkpoint.locate import locate_adapter, locate_config
from enginebox.runtime import LLM, EngineboxError
from enginebox.runtime.bundle.bundle import Bundle

from support.checkpoints import random_ids
from support.hub import COMMIT, FakeHub, announced_downloads, located_commit
from support.oracle import assert_generates_as

MODEL = "harbour/tiny"
NEXT_COMMIT = "d" * 40
UNNEEDED = (
    "README.md",
    "modeling.py",
    "pytorch_model.bin",
    "consolidated.safetensors",
    "flax_model.msgpack",
    "onnx/config.json",
    "original/tokenizer.model",
)


@pytest.fixture(scope="module")
def server():
    with FakeHub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture(scope="module")
def client(server, tmp_path_factory):
    """A process of its own, since the hub's library reads its address once, when it is imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in os.environ if name.startswith("HF_")]:
                patch.delenv(name)
            patch.setenv("HF_ENDPOINT", server.url)
            patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("home")))
            patch.setenv("no_proxy", "127.0.0.1")
            assert pool.submit(os.getenv, "HF_ENDPOINT").result() == server.url
        yield pool


@pytest.fixture
def files(tiny_llama):
    return {file.name: file.read_bytes() for file in tiny_llama.checkpoint.iterdir()}


@pytest.fixture
def hub(server, files):
    server.reset()
    server.models[MODEL] = files | {name: name.encode() for name in UNNEEDED}
    return server


@pytest.fixture
def download(client, hub, tmp_path):
    def export_from_hub(model=MODEL, output="bundle", **options):
        cache = str(tmp_path / "downloads")
        return client.submit(export, model, tmp_path / output, download_dir=cache, **options).result()

    return export_from_hub


def test_only_what_is_needed_is_downloaded_and_only_once(hub, download, files, tiny_llama):
    bundle = download()
    download(output="again")
    assert sorted(hub.downloads) == sorted(files)
    assert Bundle.open(bundle).manifest.source.revision == COMMIT
    assert (bundle / "model.weights").read_bytes() == (tiny_llama.bundle / "model.weights").read_bytes()


def test_sentence_transformers_files_are_downloaded_too(hub, download, tiny_llama):
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    listed = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules.items()
    ]
    settings = {
        "modules.json": listed,
        "sentence_bert_config.json": {"max_seq_length": 20},
        "config_sentence_transformers.json": {"prompts": {"query": "Q: "}},
        "1_Pooling/config.json": {"pooling_mode": "max"},
        "2_Dense/config.json": {"out_features": 3, "bias": False},
    }
    weight = np.ones((3, tiny_llama.model.config.hidden_size), np.float32)
    hub.models[MODEL] |= {name: json.dumps(content).encode() for name, content in settings.items()}
    hub.models[MODEL]["2_Dense/model.safetensors"] = safetensors.numpy.save({"linear.weight": weight})
    manifest = Bundle.open(download()).manifest
    pooling = manifest.pooling
    assert (manifest.geometry.max_positions, pooling.modes, pooling.size) == (20, ("max",), 3)
    assert pooling.prompts == {"query": "Q: "} and not set(hub.downloads) & set(UNNEEDED)


def test_only_the_shards_that_the_index_lists_are_downloaded(hub, download):
    published = hub.models[MODEL]
    published["part[1].safetensors"] = published.pop("model.safetensors")
    published["part1.safetensors"] = b"of an older upload"
    index = {"weight_map": {"lm_head.weight": "part[1].safetensors"}}
    published["model.safetensors.index.json"] = json.dumps(index).encode()
    download(revision=COMMIT)
    assert [name for name in hub.downloads if name.endswith((".safetensors", ".bin"))] == [
        "part[1].safetensors"
    ]


def test_the_weights_size_is_announced_unless_the_cache_holds_them(client, hub, files, tmp_path):
    assert client.submit(announced_downloads, MODEL, str(tmp_path)).result() == [
        len(files["model.safetensors"])
    ]
    # As after a commit that changed only the model's card.
    shutil.rmtree(next(tmp_path.glob("*/snapshots")))
    assert client.submit(announced_downloads, MODEL, str(tmp_path)).result() == []


def test_another_models_tokenizer_comes_without_its_weights(hub, download, tiny_llama):
    download(tiny_llama.checkpoint, tokenizer=MODEL)
    assert sorted(hub.downloads) == ["chat_template.jinja", "tokenizer.json", "tokenizer_config.json"]


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub, download):
    hub.models[MODEL]["config.json"] = b'{"model_type": "mamba"}'
    with pytest.raises(EngineboxError, match="mamba"):
        download()
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    "model, revision, said",
    [
        ("harbour/gated", None, "harbour/gated is gated.*HF_TOKEN"),
        ("harbour/tinny", None, "harbour/tinny.*spelling"),
        ("harbour/not a name", None, "not a name.*spelling"),
        (MODEL, "v9", "no revision v9.*--revision"),
    ],
)
def test_a_name_that_cannot_be_downloaded(hub, download, files, tmp_path, model, revision, said):
    hub.models["harbour/gated"] = files
    hub.gated.add("harbour/gated")
    with pytest.raises(EngineboxError, match=said):
        download(model, revision=revision)
    assert not list(tmp_path.glob("*bundle*"))


def test_a_whole_earlier_download_is_used_when_the_hub_fails(hub, download):
    hub.refused_files.add("model.safetensors")
    with pytest.raises(EngineboxError, match="downloading it failed"):
        download()
    hub.refused_files.clear()
    download()
    hub.is_refusing = True
    assert Bundle.open(download(output="again")).manifest.source.revision == COMMIT


@pytest.fixture
def locate(client, hub, tmp_path):
    return lambda **options: client.submit(located_commit, MODEL, str(tmp_path), **options).result()


@pytest.fixture
def updated(hub, locate):
    """The model's files, in a commit with new weights that follows the one in the cache."""
    assert locate() == COMMIT
    hub.commit = NEXT_COMMIT
    hub.models[MODEL]["model.safetensors"] += b" "
    return hub.models[MODEL]


@pytest.mark.parametrize(
    "start, end, fault",
    [
        *(("", "", fault) for fault in ("silent", "login page", 401, 404, 429, 500)),
        ("HEAD", "config.json", "silent"),
        ("HEAD", "model.safetensors", "silent"),
        ("GET", "model.safetensors", "stalled"),
        ("GET", "model.safetensors", 403),
    ],
)
def test_a_failed_update_leaves_the_earlier_download_in_use(
    hub, locate, updated, tmp_path, start, end, fault
):
    hub.faults[start, end] = fault
    assert locate() == COMMIT
    assert next(tmp_path.glob("*/refs/main")).read_text() == COMMIT


def test_a_commit_that_cannot_be_used_leaves_the_earlier_download_in_use(locate, updated):
    updated["config.json"] = b'{"model_type": "mamba"}'
    assert locate() == COMMIT
    updated.clear()
    assert locate() == COMMIT


def test_a_slow_update_is_waited_for_and_then_used(hub, locate, updated):
    hub.faults["GET", "model.safetensors"] = "slow"
    assert locate(silent_seconds=2) == NEXT_COMMIT
    hub.is_refusing = True
    assert locate() == NEXT_COMMIT


def test_a_newer_config_alone_does_not_hide_the_earlier_download(client, hub, locate, updated, tmp_path):
    assert client.submit(locate_config, MODEL, None, str(tmp_path)).result().name == NEXT_COMMIT
    ref = next(tmp_path.glob("*/refs/main"))
    assert ref.read_text() == COMMIT
    hub.is_refusing = True
    ref.write_text(NEXT_COMMIT)  # as transformers would have
    assert locate() == COMMIT

    ref.with_name("another-branch").write_text(COMMIT)
    with pytest.raises(EngineboxError, match="downloading it failed"):
        locate()


def test_a_full_disk_while_downloading(client, download):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    client.submit(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, usual[1])).result()
    try:
        with pytest.raises(EngineboxError, match=r"no room.*--download-dir"):
            download()
    finally:
        client.submit(resource.setrlimit, resource.RLIMIT_FSIZE, usual).result()


def test_a_named_template_for_tools_is_downloaded_and_used(hub, download):
    hub.models[MODEL]["additional_chat_templates/tool_use.jinja"] = b"WITH TOOLS"
    assert "{% if tools %}\nWITH TOOLS{% else %}" in (download() / "chat_template.jinja").read_text()


def test_a_bundle_is_served_by_its_hub_name(client, hub, download, tiny_llama, tmp_path):
    files = {file.name: file.read_bytes() for file in tiny_llama.bundle.iterdir()}
    hub.models["harbour/bundle"] = files | {"README.md": b"A bundle."}
    settings = Settings(model="harbour/bundle", revision="main", download_dir=str(tmp_path / "downloads"))

    assert client.submit(describe_model, settings).result().is_bundle
    assert hub.downloads == ["manifest.json"]
    bundle = client.submit(runnable_bundle, settings).result()
    assert sorted(hub.downloads) == sorted(files)
    with LLM(bundle.path) as llm:  # whose files are links into the hub's cache
        assert_generates_as(llm, tiny_llama.model, [random_ids(9)])
    with pytest.raises(EngineboxError, match="is a bundle already"):
        download("harbour/bundle")

    del hub.models["harbour/bundle"]["model.weights"]
    hub.commit = NEXT_COMMIT
    assert client.submit(runnable_bundle, settings).result().path == bundle.path
    with pytest.raises(EngineboxError, match=r"lacks model\.weights"):
        client.submit(runnable_bundle, replace(settings, download_dir=str(tmp_path / "other"))).result()


@pytest.mark.parametrize("kinds", [["safetensors", "bin"], ["bin"]])
def test_an_adapter_brings_its_config_and_one_kind_of_weights(client, hub, download, tmp_path, kinds):
    names = ["adapter_config.json", *(f"adapter_model.{kind}" for kind in kinds), "optimizer.pt"]
    hub.models[MODEL] = {name: name.encode() for name in names}
    folder = client.submit(locate_adapter, MODEL, str(tmp_path / "adapters")).result()
    assert sorted(os.listdir(folder)) == sorted(hub.downloads) == names[:2]
    with pytest.raises(EngineboxError, match=f"is an adapter, not a model.*NAME={MODEL}"):
        download()
