"""One format is written in different ways by different tools. Each is read as its maker reads it."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from enginebox.export import export
from enginebox.export.checkpoint.mistral_params import read_params
from enginebox.export.checkpoint.quantization_config import take_quantization
from enginebox.export.quantization.config import packed_format
from enginebox.export.quantization.packed import PackedReader
from enginebox.export.tensors import Tensors
from enginebox.runtime import LLM, EngineboxError

from support.checkpoints import edit_json, edit_tensors, random_ids, save_checkpoint
from support.graphs import graph_divergence, write_tensorrt_graph
from support.oracle import assert_generates_as
from support.quantised import QUANTISED, gptq_tensors, save_awq, save_fp8_dividing, save_gptq

LAYER = "layers.0.mlp.down_proj"


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def edit_quantization(folder, **changes):
    edit_json(folder / "config.json", quantization_config=quantization_config(folder) | changes)


def reader_of(folder, config):
    return PackedReader(Tensors([folder / "model.safetensors"]), packed_format(config))


def save_layer(folder, tensors):
    save_file({f"{LAYER}.{suffix}": each for suffix, each in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("method", ["tensor", "row", "block"])
def test_gptqmodels_fp8_scales_divide(tmp_path, method):
    model = save_fp8_dividing(tmp_path, method)
    reader = reader_of(tmp_path, quantization_config(tmp_path))
    reader.gpu_arch = "sm120"
    weights = reader.read(LAYER, 128, 256).widened("float32").values
    np.testing.assert_allclose(weights, model.model.get_submodule(LAYER).weight.data, rtol=1e-6)
    assert not reader.activations


def test_scales_that_are_read_upside_down_are_refused(tmp_path):
    save_fp8_dividing(tmp_path)
    edit_quantization(tmp_path, weight_scale_semantics=None, weight_scale_method=None)
    with pytest.raises(EngineboxError, match="do not mean what the quantization_config says"):
        export(tmp_path, tmp_path / "bundle")


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_a_gptq_zero_point_of_0_borrows_from_its_neighbour(tmp_path, bits, version):
    zeros = np.array([[0, 5, 0, 0, 1, 7, 2**bits - 1, 0]]).T
    codes = np.arange(64).reshape(8, 8) % 16
    tensors = gptq_tensors(codes, zeros, np.ones((8, 1), np.float16), np.zeros(8), bits, version)
    if (bits, version) == (4, "gptq"):
        assert tensors["qzeros"].item() % 2**32 == 0xFE5FEF3F
    save_layer(tmp_path, tensors)
    config = {"quant_method": "gptq", "bits": bits, "format": version, "checkpoint_format": None}
    weights = reader_of(tmp_path, config).read(LAYER, 8, 8).widened("float32").values
    np.testing.assert_array_equal(weights, codes - zeros)


@pytest.mark.parametrize(
    "model_type, activation, sizes",
    [
        ("mpt", "ffn.act", {"d_model": 64, "n_heads": 4}),
        ("bloom", "mlp.gelu_impl", {"hidden_size": 64, "n_head": 4}),
        ("gpt_neox", "mlp.act", {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 256}),
    ],
)
def test_awq_divides_after_an_activation_with_no_gate(tmp_path, model_type, activation, sizes):
    model = save_checkpoint(tmp_path, model_type, tie_word_embeddings=False, **sizes)
    save_awq(tmp_path, model)
    scales = {}
    for name, module in model.named_modules():
        if name.endswith(f".{activation}"):
            divisors = scales[f"{name}.scales"] = torch.linspace(0.25, 3 + len(scales), 256).half()
            module.register_forward_hook(lambda _, __, output, divisors=divisors: output / divisors)
    assert len(scales) == 2
    edit_tensors(tmp_path, lambda tensors: tensors | scales)

    with LLM(export(tmp_path, tmp_path / "cpu", verify=True)) as llm:
        assert_generates_as(llm, model, [random_ids(20)])
    assert graph_divergence(write_tensorrt_graph(tmp_path, tmp_path / "gpu"), model) < 2e-4


@pytest.mark.parametrize("kind", ["fp8-by-tensor", None])
def test_scales_for_a_kv_cache_change_nothing(tmp_path, caplog, kind):
    QUANTISED[kind](tmp_path) if kind else save_checkpoint(tmp_path)
    plain = export(tmp_path, tmp_path / "plain")
    names = ["kv_scale", "k_proj.k_scale", "attn.prob_scale", "kv_fake_quantizer.qscale_act"]
    names += ["q_proj.activation_scale"] if kind else []
    scales = {f"model.layers.0.self_attn.{name}": torch.tensor(0.5) for name in names}
    edit_tensors(tmp_path, lambda tensors: tensors | scales)
    scaled = export(tmp_path, tmp_path / "scaled")
    assert (scaled / "model.weights").read_bytes() == (plain / "model.weights").read_bytes()
    assert caplog.text.count("scales for a quantised KV cache") == 1


@pytest.mark.parametrize("names", [("weight_scale_inv", "activation_scale"), ("qscale_weight", "qscale_act")])
def test_mistrals_names_for_fp8_scales(tmp_path, names):
    sizes = dict.fromkeys(
        ["dim", "hidden_dim", "n_layers", "n_heads", "n_kv_heads", "norm_eps", "vocab_size"], 1
    )
    params = sizes | {"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}
    (tmp_path / "params.json").write_text(json.dumps(params))
    codes = torch.full((16, 16), 3.0).to(torch.float8_e4m3fn)
    save_layer(tmp_path, {"weight": codes, names[0]: torch.tensor(0.5), names[1]: torch.tensor(0.25)})
    file = tmp_path / "params.json"
    reader = reader_of(tmp_path, take_quantization(read_params(file), file))
    reader.gpu_arch = "sm89"
    assert reader.holds(LAYER)
    matrix = reader.read(LAYER, 16, 16)
    assert (matrix.widened("float32").values == 1.5).all() and matrix.scaling.activations.scale == 0.25


def test_an_unknown_tensor_is_refused_with_no_advice_to_remove_it(tmp_path):
    save_gptq(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors | {f"model.{LAYER}.pre_quant_scale": torch.ones(256)})
    with pytest.raises(EngineboxError, match=r"pre_quant_scale.*use another checkpoint\.$"):
        export(tmp_path, tmp_path / "bundle")


def test_an_unknown_key_is_named_once(tmp_path, caplog):
    save_gptq(tmp_path)
    edit_quantization(
        tmp_path, hadamard=True, unset=None, damp_percent=0.01, meta={"quantizer": ["gptqmodel:5"]}
    )
    export(tmp_path, tmp_path / "bundle")
    assert caplog.text.count("sets hadamard, which enginebox does not know") == 1


def test_unknown_keys_inside_compressed_tensors_groups(tmp_path):
    QUANTISED["nvfp4"](tmp_path)
    config = quantization_config(tmp_path)
    assert packed_format(config).unknown_keys(config) == []
    config["config_groups"]["group_0"]["weights"]["codebook"] = "nf4"
    assert packed_format(config).unknown_keys(config) == ["group_0.weights.codebook"]


@pytest.mark.parametrize(
    "method, changes, named",
    [
        ("fp8", {"weight_scale_semantics": "squared"}, "weight_scale_semantics"),
        ("fp8", {"dynamic": {"+:.*": {"format": "float8_e5m2"}}}, "float8_e5m2"),
        ("fp8", {"activation_scheme": "by-layer"}, "activation_scheme"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"bits": 4, "pack_dtype": "int16"}, "pack_dtype"),
    ],
)
def test_another_layout_is_refused_by_name(method, changes, named):
    with pytest.raises(EngineboxError, match=named):
        packed_format({"quant_method": method} | changes)
