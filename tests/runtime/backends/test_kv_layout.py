"""Each layer's cache spec: recorded at export, derived for older bundles, and refused if no backend can run it."""

import json
import shutil

import pytest
import transformers

from enginebox.cli.commands import inspect
from enginebox.cli.settings.fields import Settings
from enginebox.export import export
from enginebox.runtime import LLM, EngineboxError, SamplingParams
from enginebox.runtime.backends import open_backend
from enginebox.runtime.backends.cpu import pool
from enginebox.runtime.backends.kv_layout import kv_layout
from enginebox.runtime.backends.tensorrt.sizing import forecast_limits, token_bytes, with_pools
from enginebox.runtime.bundle.bundle import MANIFEST, Bundle
from enginebox.runtime.bundle.manifest import CacheSpec, Geometry
from enginebox.runtime.options import EngineOptions

from support.checkpoints import random_ids, save_checkpoint
from support.oracle import assert_generates_as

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


def test_inspect_tells_of_layers_with_other_heads_or_none(tmp_path, capsys):
    save_checkpoint(tmp_path, "gemma4_text", with_tokenizer=False)
    said = inspected(tmp_path, capsys, target="cpu")["Other KV heads"]
    assert said == "2 of 32 in 1 of 4 layers; none in 2 of 4 layers, which read an earlier layer's"


def test_a_window_lets_a_sequence_outgrow_the_cache(exported, capsys):
    checkpoint, bundle = exported
    rows = inspected(bundle, capsys, kv_cache_tokens=4096, max_model_len=256)
    assert rows["With windows"] == "6400 tokens, as 25 sequences of 256"  # 512 blocks, 16 + 4 for each
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    with LLM(bundle, threads=1, kv_cache_tokens=128, max_num_batched_tokens=16) as llm:
        assert_generates_as(llm, model, [random_ids(160)])


def geometry_with(specs):
    return Geometry(len(specs), 8, 8, 256, 1000, 8192, cache=tuple(specs), cache_groups=True)


@pytest.mark.parametrize(
    ("full", "sliding", "windows", "planes"),
    [(10, 50, (1024,) * 5, 10), (12, 12, (1024,), 12), (4, 22, (1024,) * 6, 4), (32, 0, (), 32)],
)
def test_groups_are_few_and_waste_little(full, sliding, windows, planes):
    specs = [CacheSpec("full", 8, 256)] * full + [CacheSpec("window", 8, 256, 1024)] * sliding
    layout = kv_layout(geometry_with(specs))
    assert (layout.windows, layout.num_planes) == ((None, *windows), planes)
    assert kv_layout(geometry_with(specs), context_length=1024).windows == (None,)


@pytest.mark.parametrize(
    ("slot_mib", "options", "on_cpu", "on_gpu"),
    [
        (16, {}, 128, 512),
        (16, {"max_num_seqs": 4}, 20, 20),
        (128, {}, 24, 64),
        (128, {"state_slots": 70}, 70, 70),
    ],
)
def test_state_slots_follow_the_memory_unless_they_are_set(monkeypatch, slot_mib, options, on_cpu, on_gpu):
    monkeypatch.setattr(pool, "usable_memory", lambda: 16 << 30)
    geometry = geometry_with([CacheSpec("full", 8, 256), CacheSpec("recurrent", state_size=slot_mib << 18)])

    def slots(**options):
        options = EngineOptions(gpu_memory_utilization=1, **options)
        free = 33 << 29  # 16 GiB, and the headroom
        gpu = with_pools(forecast_limits(geometry, options), geometry, "float16", options, 0, free, free)
        return pool.pool_capacity(geometry, "int16", options, 0).num_state_slots, gpu.num_state_slots

    assert slots(**options) == (on_cpu, on_gpu)
    with pytest.raises(EngineboxError, match="2000 slots of recurrent state need"):
        slots(state_slots=2000)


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
