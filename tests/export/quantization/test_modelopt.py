"""ModelOpt's checkpoints, whose settings may stand in config.json, in hf_quant_config.json or in both."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from enginebox.export.checkpoint.locate import locate
from enginebox.export.checkpoint.quantization_config import take_quantization
from enginebox.export.quantization.config import packed_format
from enginebox.export.quantization.packed import PackedReader
from enginebox.export.tensors import Tensors
from enginebox.runtime import EngineboxError

from support.checkpoints import edit_tensors
from support.graphs import graph_divergence, write_tensorrt_graph
from support.oracle import assert_exports_as
from support.quantised import save_modelopt

FP8 = torch.float8_e4m3fn
# Each row is 1, 6, 1, 6 and so on.
NVFP4_LAYER = {
    "weight": torch.full((32, 16), 0x72, dtype=torch.uint8),
    "weight_scale": torch.full((32, 2), 4.0).to(FP8),
    "weight_scale_2": torch.tensor(0.25),
    "input_scale": torch.tensor(0.125),
}


def settings_of(folder, inline=None, separate=None):
    if separate is not None:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": separate}))
    return take_quantization({"quantization_config": inline}, folder / "config.json")


def reader_of(folder, settings, **layers):
    tensors = {
        f"model.{name}.{suffix}": each.clone() for name in layers for suffix, each in layers[name].items()
    }
    save_file(tensors, folder / "model.safetensors")
    reader = PackedReader(
        Tensors([folder / "model.safetensors"]), packed_format(settings_of(folder, None, settings))
    )
    reader.gpu_arch = "sm120"
    return reader


@pytest.mark.parametrize("algorithm", ["NVFP4", "FP8"])
def test_a_checkpoint_with_only_the_separate_file(tmp_path, caplog, algorithm):
    model = save_modelopt(tmp_path, algorithm)
    cache = {f"model.layers.0.self_attn.k_proj.{name}": torch.tensor(0.5) for name in ("k_scale", "k_bias")}
    edit_tensors(tmp_path, lambda tensors: tensors | cache)
    assert tmp_path / "hf_quant_config.json" in locate(str(tmp_path)).files()
    assert_exports_as(tmp_path, model)
    assert graph_divergence(write_tensorrt_graph(tmp_path, tmp_path / "gpu", gpu_arch="sm80"), model) < 2e-4
    assert "quantised KV cache" in caplog.text and "does not know" not in caplog.text


def test_each_layer_of_a_mix_quantises_its_inputs_as_its_own_algorithm_says(tmp_path):
    fp8 = {"weight": torch.ones(32, 32).to(FP8), "weight_scale": torch.tensor(0.5)}
    algorithms = {"a": "NVFP4", "b": "W4A16_NVFP4", "c": "FP8", "d": "FP8_PER_CHANNEL_PER_TOKEN"}
    layers = {f"model.language_model.{name}": {"quant_algo": each} for name, each in algorithms.items()}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    static = fp8 | {"input_scale": torch.tensor(2.0)}
    reader = reader_of(tmp_path, settings, a=NVFP4_LAYER, b=NVFP4_LAYER, c=static, d=fp8)
    matrices = {name: reader.read(name, 32, 32) for name in algorithms}
    assert {name: each.scale for name, (_, each) in reader.activations.items()} == {
        "a": 0.125,
        "c": 2,
        "d": None,
    }
    np.testing.assert_array_equal(matrices["a"].widened("float32").values, np.tile([1, 6], (32, 16)))


@pytest.mark.parametrize(
    "settings, scales",
    [
        ({"quant_algo": "fp8_pb_wo", "group_size": 32}, torch.tensor([1, 2, 4, 8]).view(2, 1, 2, 1) / 128),
        (
            {"quant_algo": "MXFP8"},
            torch.tensor([[120, 121], [122, 123]], dtype=torch.uint8).repeat_interleave(32, 0),
        ),
    ],
)
def test_fp8_in_blocks_and_groups(tmp_path, settings, scales):
    reader = reader_of(tmp_path, settings, a={"weight": torch.ones(64, 64).to(FP8), "weight_scale": scales})
    weights = reader.read("a", 64, 64).widened("float32").values
    np.testing.assert_array_equal(128 * weights, np.kron([[1, 2], [4, 8]], np.ones((32, 32))))


@pytest.mark.parametrize(
    "inline, separate",
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, None),
        ({"quant_algo": "NVFP4", "quant_library": "modelopt"}, None),
        ({"quant_method": "modelopt_fp4", "quantization": {"quant_algo": "NVFP4"}}, None),
        ({"quant_method": "modelopt", "quant_algo": None}, {"quant_algo": "NVFP4", "group_size": 16}),
    ],
)
def test_the_places_where_versions_put_their_settings(tmp_path, inline, separate):
    settings = settings_of(tmp_path, inline, separate)
    packing = packed_format(settings)
    assert (packing.method, packing.code, packing.unknown_keys(settings)) == ("modelopt", "fp4", [])


def test_a_separate_file_that_quantises_no_weights_or_is_overruled(tmp_path, caplog):
    assert settings_of(tmp_path, None, {"quant_algo": None, "kv_cache_quant_algo": "FP8"}) is None
    assert settings_of(tmp_path, {"quant_method": "fp8"}, {"quant_algo": "NVFP4"}) == {"quant_method": "fp8"}
    assert "hf_quant_config.json is not used" in caplog.text


@pytest.mark.parametrize(
    "inline, separate, named",
    [
        (None, {"quant_algo": "NVFP4_AWQ"}, "quant_algo is NVFP4_AWQ,"),
        (
            None,
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}},
            "AWQ for a",
        ),
        (None, {"quant_algo": "MIXED_PRECISION"}, "quantized_layers"),
        (None, {}, "hf_quant_config.json names no quant_algo"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, {"quant_algo": "NVFP4"}, "FP8, but .* has NVFP4"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, inline, separate, named):
    with pytest.raises(EngineboxError, match=named):
        settings_of(tmp_path, inline, separate)
