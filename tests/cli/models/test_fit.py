"""A model that is too large for one GPU, known only by its config."""

import json
import re

import pytest

pytest.importorskip("triton")

from enginebox.cli.commands import export, inspect
from enginebox.cli.models.bundles import runnable_bundle
from enginebox.cli.settings.fields import Settings
from enginebox.runtime import EngineboxError

OPT_66B = {
    "model_type": "opt",
    "dtype": "float16",
    "hidden_size": 9216,
    "word_embed_proj_dim": 9216,
    "ffn_dim": 36864,
    "num_hidden_layers": 64,
    "num_attention_heads": 72,
}


@pytest.fixture
def opt(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(OPT_66B))
    (tmp_path / "model.safetensors").touch()
    return str(tmp_path)


@pytest.fixture
def inspected(opt, capsys):
    def inspected(**settings):
        inspect.run(Settings(opt, **settings))
        return dict(re.split(r"  +", line, maxsplit=1) for line in capsys.readouterr().out.splitlines())

    return inspected


def test_inspect_gives_each_ranks_memory_and_the_smallest_size(plug_in, inspected):
    plug_in(has_card=False)
    rows = inspected(target="tensorrt", tensor_parallel_size=4)
    # 64 layers of 12 * 9216 ** 2 weights, and on rank 0 the tables.
    assert rows["Weights by rank"] == "31.3 GiB, 30.4 GiB, 30.4 GiB, 30.4 GiB"
    assert rows["KV per token"] == "576.0 KiB in float16 on each rank"
    assert rows["Host memory to build"] == "about 47.9 GiB"
    assert rows["Tokens that fit (24 GiB)"].startswith("none")
    smallest = [rows[f"Smallest size that fits ({size} GiB)"].split()[-1] for size in (24, 48, 80)]
    assert smallest == ["8", "4", "2"]


def test_experts_take_gpu_memory_but_none_to_build(plug_in, inspected, tmp_path):
    plug_in(has_card=False)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mixtral"}))  # the defaults are 8x7B's
    rows = inspected(target="tensorrt", tensor_parallel_size=2)
    # 32 layers of 8 * 3 * 4096 * 14336 weights.
    assert rows["Weights"].startswith("87.0 GiB") and rows["Experts"].startswith("84.0 GiB")
    assert (rows["Host memory to build"], rows["Disk for the bundle"]) == ("about 3.6 GiB", "about 90.0 GiB")
    assert rows["Smallest size that fits (80 GiB)"].endswith("size 2")


def test_a_model_that_does_not_fit_says_so(plug_in, opt, inspected, tmp_path, caplog):
    plug_in(memory_bytes=80 << 30)
    words = r"does not fit this GPU \(Test double, 80.0 GiB\): with 122.4 GiB .*--tensor-parallel-size 2, "
    assert re.search(words, inspected()["Warning"])
    assert "Warning" not in inspected(tensor_parallel_size=2)
    with pytest.raises(EngineboxError, match=words):
        runnable_bundle(Settings(opt))
    with pytest.raises(EngineboxError, match="needs 2 GPUs"):
        runnable_bundle(Settings(opt, tensor_parallel_size=2))

    with pytest.raises(EngineboxError):  # it has no weights
        export.run(Settings(opt, output=str(tmp_path / "bundle")))
    assert re.search(words, caplog.text)


def test_inspect_warns_of_weights_that_outgrow_the_hosts_memory(inspected, monkeypatch):
    monkeypatch.setattr("enginebox.cli.models.fit.usable_memory", lambda: 64 << 30)
    assert "may use 64.0 GiB" in inspected(target="cpu")["Warning"]
    assert "Warning" not in inspected(target="cpu", quantize="int4")
