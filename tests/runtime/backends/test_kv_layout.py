"""Each layer's cache spec: recorded at export, derived for older bundles, and refused if no backend can run it."""

import json
import shutil

import pytest

from enginebox.cli.commands import inspect
from enginebox.cli.settings.fields import Settings
from enginebox.export import export
from enginebox.runtime import LLM, EngineboxError, SamplingParams
from enginebox.runtime.backends import open_backend
from enginebox.runtime.backends.tensorrt.sizing import token_bytes
from enginebox.runtime.bundle.bundle import MANIFEST, Bundle
from enginebox.runtime.options import EngineOptions

from support.checkpoints import random_ids, save_checkpoint

FULL = {"kind": "full", "num_kv_heads": 2, "head_dim": 16}
WINDOW = FULL | {"kind": "window", "window": 20}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A checkpoint with one full layer and one with a window, and its bundle."""
    folder = tmp_path_factory.mktemp("ministral")
    save_checkpoint(folder / "checkpoint", "ministral")
    return folder / "checkpoint", export(folder / "checkpoint", folder / "bundle")


def copy_with_cache(bundle, folder, cache, target="cpu"):
    shutil.copytree(bundle, folder)
    manifest = json.loads((folder / MANIFEST).read_text()) | {"target": target}
    del manifest["geometry"]["cache"]
    if cache is not None:
        manifest["geometry"]["cache"] = cache
    (folder / MANIFEST).write_text(json.dumps(manifest))
    return folder


def inspected(model, capsys, **settings):
    inspect.run(Settings(str(model), **settings))
    rows = (line.split("  ", 1) for line in capsys.readouterr().out.splitlines())
    return {name: value.strip() for name, value in rows}


def test_export_records_each_layers_spec_and_inspect_shows_the_window(exported, capsys):
    _, bundle = exported
    assert json.loads((bundle / MANIFEST).read_text())["geometry"]["cache"] == [FULL, WINDOW]
    for model in exported:
        rows = inspected(model, capsys, target="cpu")
        assert rows["Sliding window"] == "20 tokens in 1 of 2 layers"
        assert rows["KV per token"] == "0.5 KiB in float32"  # 2 layers, keys and values, 2 heads of 16


def test_a_bundle_without_specs_gets_the_same_pool_and_the_same_tokens(exported, tmp_path, capsys):
    _, bundle = exported
    older = copy_with_cache(bundle, tmp_path / "older", None)

    def outcome(folder):
        with LLM(folder, threads=1, kv_cache_tokens=64) as llm:
            (result,) = llm.generate([random_ids(40)], SamplingParams(max_tokens=8, temperature=0))
        return result.choices[0].token_ids, inspected(folder, capsys)["Tokens that fit"]

    assert outcome(older) == outcome(bundle)
    assert "Sliding window" not in inspected(older, capsys)
    for folder in (older, bundle):
        assert token_bytes(Bundle.read(folder).manifest.geometry, "float16") == 2 * 2 * 2 * 16 * 2


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
@pytest.mark.parametrize(
    "cache, expected",
    [
        ([FULL, {"kind": "latent", "state": [4, 8]}], "Layer 1 .* kind 'latent'.*Upgrade enginebox"),
        ([FULL, {"kind": "recurrent"}], "Layer 1 .* no state_size"),
        ([{"kind": "shared", "source": 1}, FULL], "Layer 0 shares layer 1's cache"),
        ([FULL, {"kind": "full"}], "Layer 1 caches 0 KV heads of 0"),
        ([FULL], "2 layers, but geometry.cache .* describes 1"),
        ([], "describes 0"),
    ],
)
def test_specs_that_no_backend_can_run_are_refused_by_name(exported, tmp_path, target, cache, expected):
    bundle = copy_with_cache(exported[1], tmp_path / "bundle", cache, target)
    with pytest.raises(EngineboxError, match=expected):
        open_backend(Bundle.open(bundle), EngineOptions())
    with pytest.raises(EngineboxError, match=expected):
        inspect.run(Settings(str(bundle)))
