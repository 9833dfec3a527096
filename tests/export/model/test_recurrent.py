"""Qwen3.5 and Qwen3-Next as they are published, quantised and divided among ranks, beside transformers."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from enginebox.export import export
from enginebox.export.checkpoint.config import read_config
from enginebox.runtime import LLM, EngineboxError

from support.checkpoints import VOCAB_SIZE, edit_tensors, save_published
from support.graphs import graph_divergence, write_tensorrt_graph
from support.oracle import assert_exports_as
from support.quantised import save_awq, save_fp8_blocks, save_gptq

SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "max_position_embeddings": 256,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}
QWEN3_5 = SIZES | {
    "attn_output_gate": True,
    "output_gate_type": "swish",
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
TOWER |= {"patch_size": 2, "num_position_embeddings": 4}
CONFIGS = {
    "qwen3_5": {
        "text_config": QWEN3_5 | {"model_type": "qwen3_5_text", "intermediate_size": 128},
        "vision_config": TOWER | {"model_type": "qwen3_5"},
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe": {
        "text_config": QWEN3_5 | EXPERTS | {"model_type": "qwen3_5_moe_text"},
        "vision_config": TOWER,
    },
    "qwen3_next": SIZES
    | EXPERTS
    | {"intermediate_size": 128, "mlp_only_layers": [1], "norm_topk_prob": False, "rms_norm_eps": 1e-3}
    | {"partial_rotary_factor": 0.5, "rope_theta": 5e6, "rope_scaling": None},
}


# What Qwen's quantised releases leave in floats, and what others' AWQ versions do.
ALWAYS_PLAIN = ["visual", "embed", "lm_head", "shared_expert_gate"]
GATES = ["in_proj_a", "in_proj_b"]
QUANTISED = {
    "fp8": (save_fp8_blocks, GATES),
    "gptq": (save_gptq, ["attn", "shared_expert"]),
    "awq": (save_awq, GATES),
}


def add_prediction_head(folder):
    edit_tensors(folder, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(64, 128)})


def save(folder, model_type):
    return save_published(folder, model_type, CONFIGS[model_type])


@pytest.mark.parametrize("model_type", CONFIGS)
def test_published_forms_match_transformers(tmp_path, model_type):
    model = save(tmp_path, model_type)
    if model_type == "qwen3_5_moe":
        save_file(model.state_dict(), tmp_path / "model.safetensors")
    names = " ".join(load_file(tmp_path / "model.safetensors"))
    layouts = {
        "qwen3_5": r"model\.language_model\.layers\.0\.linear_attn\.in_proj_qkv\.",
        "qwen3_5_moe": r"model\.language_model\.layers\.0\.mlp\.experts\.gate_up_proj",
        "qwen3_next": r"model\.layers\.0\.mlp\.experts\.3\.up_proj",
    }
    assert re.search(layouts[model_type], names)
    add_prediction_head(tmp_path)
    assert_exports_as(tmp_path, model, verify=True)


@pytest.mark.parametrize(("model_type", "ranks"), [("qwen3_5", 2), ("qwen3_next", 4)])
def test_ranks_divide_the_value_heads_and_may_share_a_key_head(tmp_path, model_type, ranks):
    model = save(tmp_path, model_type)
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", tensor_parallel_size=ranks)
    assert graph_divergence(graph, model, length=10) < 2e-4


@pytest.mark.parametrize(
    ("model_type", "method"), [("qwen3_next", "fp8"), ("qwen3_5_moe", "gptq"), ("qwen3_5_moe", "awq")]
)
def test_quantised_releases_match_transformers(tmp_path, model_type, method):
    save_quantised, plain = QUANTISED[method]
    model = save_quantised(tmp_path, model=save(tmp_path, model_type), ignore=ALWAYS_PLAIN + plain)
    add_prediction_head(tmp_path)
    assert_exports_as(tmp_path, model, verify=True, dtype="float32")


def test_quantize_is_verified_with_the_same_rounding_and_an_image_is_refused(tmp_path):
    save(tmp_path, "qwen3_5_moe")
    with LLM(export(tmp_path, tmp_path / "bundle", quantize="int8", verify=True)) as llm:
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
        with pytest.raises(EngineboxError, match="vision tower of a qwen3_5_moe"):
            llm.chat([{"role": "user", "content": [image]}])


def test_the_type_may_be_declared_only_inside_the_wrapper(tmp_path):
    text = CONFIGS["qwen3_5"]["text_config"] | {"dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    assert read_config(tmp_path).declared_dtype == "bfloat16"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("output_gate_type", "sigmoid"),
        ("attn_output_gate", False),
        ("hidden_act", "gelu"),
        ("linear_num_key_heads", 3),
        ("linear_conv_kernel_dim", 0),
        ("layer_types", ["linear_attention"] * 3),
        ("layer_types", ["linear_attention", "full_attention", "sliding_attention"]),
    ],
)
def test_what_the_graph_would_not_follow_is_refused(tmp_path, key, value):
    stored = CONFIGS["qwen3_5"]["text_config"] | {key: value}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    with pytest.raises(EngineboxError, match=key):
        read_config(tmp_path)
