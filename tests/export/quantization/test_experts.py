"""Quantised experts, stored one by one or fused, stay packed and give what transformers gives."""

import functools

import pytest
import torch
from safetensors.torch import save_file

from enginebox.export import export

from support.checkpoints import edit_json, edit_tensors, save_checkpoint
from support.graphs import graph_divergence, write_tensorrt_graph
from support.oracle import assert_exports_as
from support.quantised import save_awq, save_compressed, save_fp8_blocks, save_gptq, save_modelopt

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1, "num_experts_per_tok": 2}
QWEN_SIZES = SIZES | {"moe_intermediate_size": 128, "num_experts": 3, "mlp_only_layers": []}
GPT_OSS_SIZES = SIZES | {"intermediate_size": 96, "num_local_experts": 3}

ONE_BY_ONE = {
    "gptq": functools.partial(save_gptq, group_size=32, act_order="by-width"),
    "awq": save_awq,
    "fp8-by-block": save_fp8_blocks,
    "compressed-int4": functools.partial(save_compressed, preset="W4A16_ASYM", group_size=32),
    "modelopt-nvfp4": functools.partial(save_modelopt, algorithm="NVFP4", fused=False),
}


def assert_packed(bundle, model):
    """The embedding and the head stay in float32."""
    tables = 2 * 4 * model.lm_head.weight.numel()
    in_layers = sum(parameter.numel() for parameter in model.model.layers.parameters())
    assert (bundle / "model.weights").stat().st_size - tables < 2 * in_layers


@pytest.mark.parametrize("kind", ONE_BY_ONE)
def test_experts_stored_one_by_one(tmp_path, caplog, kind):
    model = ONE_BY_ONE[kind](tmp_path, model=save_checkpoint(tmp_path, "qwen3_moe", **QWEN_SIZES))
    assert_packed(assert_exports_as(tmp_path, model, verify=kind == "modelopt-nvfp4"), model)
    assert "Widened" not in caplog.text


def test_verify_fuses_the_experts_where_transformers_would_not(tmp_path):
    model = save_gptq(tmp_path, group_size=32, model=save_checkpoint(tmp_path, "granitemoe", **GPT_OSS_SIZES))
    assert_exports_as(tmp_path, model, verify=True)


@pytest.mark.parametrize("kind", ["gptq", "modelopt-nvfp4"])
def test_ranks_divide_quantised_experts_between_groups(tmp_path, caplog, kind):
    model = ONE_BY_ONE[kind](tmp_path, model=save_checkpoint(tmp_path, "qwen3_moe", **QWEN_SIZES))
    assert_exports_as(tmp_path, model, tensor_parallel_size=2)
    assert "Widened" not in caplog.text


def test_an_expert_whose_halves_cannot_be_joined_is_widened(tmp_path, caplog):
    model = save_checkpoint(tmp_path, "qwen3_moe", **QWEN_SIZES)
    assert_exports_as(tmp_path, save_gptq(tmp_path, group_size=32, act_order=True, model=model))
    assert "Widened layers.0.experts.2.gate+up" in caplog.text


@pytest.mark.parametrize("block", [[32, 64], None])
def test_fused_fp8_as_transformers_saves_it(tmp_path, block):
    model = save_checkpoint(tmp_path, "qwen3_moe", **QWEN_SIZES)
    state = dict(model.state_dict())
    for name in [name for name in state if ".experts." in name]:
        count, outputs, inputs = state[name].shape
        height, width = block or (outputs // 2 if "gate_up" in name else outputs, inputs)
        blocks = state[name].view(count, -1, height, inputs // width, width)
        scales = blocks.abs().amax((2, 4), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        blocks[:] = codes.float() * scales
        state |= {name: codes.view(count, outputs, inputs), f"{name}_scale_inv": scales[:, :, 0, :, 0]}
        state[f"{name}_activation_scale"] = torch.ones(count)
    save_file(state, tmp_path / "model.safetensors")
    edit_json(
        tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": block}
    )
    assert_packed(assert_exports_as(tmp_path, model, verify=bool(block)), model)


def test_gpt_oss_in_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = save_checkpoint(tmp_path, "gpt_oss", **GPT_OSS_SIZES)
    generator = torch.Generator().manual_seed(0)

    def in_mxfp4(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, inputs, outputs = tensors.pop(name).shape
            shape = count, outputs, inputs // 32
            blocks = torch.randint(0, 256, (*shape, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(120, 124, shape, dtype=torch.uint8, generator=generator)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return tensors

    edit_tensors(tmp_path, in_mxfp4)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_packed(assert_exports_as(tmp_path, model, verify=True), model)
    # With four ranks, the shares cut through MXFP4's groups.
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", tensor_parallel_size=4)
    assert graph_divergence(graph, model, length=8) < 5e-4


@pytest.mark.parametrize("model_type, sizes", [("gpt_oss", GPT_OSS_SIZES), ("glm4_moe", {})])
def test_verify_rounds_the_experts_and_not_the_router(tmp_path, caplog, model_type, sizes):
    caplog.set_level("INFO")
    save_checkpoint(tmp_path, model_type, **sizes)
    export(tmp_path, tmp_path / "bundle", quantize="int4", verify=True)
    assert "Verified" in caplog.text
