"""Qwen3.5 and Qwen3-Next as they are published, quantised and divided among ranks, beside transformers."""

import json

import pytest
import torch
import transformers

from enginebox.export import export
from enginebox.export.checkpoint.config import read_config
from enginebox.runtime import LLM, EngineboxError

from support.checkpoints import DELTA_NET, VOCAB_SIZE, edit_tensors, randomised, tiny_tokenizer
from support.graphs import graph_divergence, write_tensorrt_graph
from support.oracle import assert_exports_as
from support.quantised import save_compressed

SIZES = {name: value for name, value in DELTA_NET.items() if name != "layer_types"} | {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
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
        "text_config": QWEN3_5 | {"model_type": "qwen3_5_text", "intermediate_size": 96},
        "vision_config": TOWER | {"model_type": "qwen3_5"},
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe": {
        "text_config": QWEN3_5 | EXPERTS | {"model_type": "qwen3_5_moe_text"},
        "vision_config": TOWER,
    },
    "qwen3_next": SIZES
    | EXPERTS
    | {"intermediate_size": 96, "mlp_only_layers": [1], "norm_topk_prob": False, "rms_norm_eps": 1e-3}
    | {"partial_rotary_factor": 0.5, "rope_theta": 5e6, "rope_scaling": None},
}


def save_published(folder, model_type, **changes):
    stored = json.dumps({"model_type": model_type} | CONFIGS[model_type] | changes)
    (folder / "config.json").write_text(stored)
    has_vision = "vision_config" in CONFIGS[model_type]
    auto = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.from_pretrained(folder)
    model = randomised(auto.from_config(config, attn_implementation="eager"))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # as it is initialised, a head forgets nearly all at every token
            parameter.data = torch.linspace(-5, 1, len(parameter))
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(stored)
    edit_tensors(folder, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(64, 128)})
    return model


@pytest.mark.parametrize("model_type", CONFIGS)
def test_published_forms_match_transformers(tmp_path, model_type):
    assert_exports_as(tmp_path, save_published(tmp_path, model_type), verify=True)


@pytest.mark.parametrize("model_type, ranks", [("qwen3_5", 2), ("qwen3_next", 6)])
def test_ranks_divide_the_value_heads_and_may_share_a_key_head(tmp_path, model_type, ranks):
    model = save_published(tmp_path, model_type, **({"num_experts": 0} if model_type == "qwen3_next" else {}))
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", tensor_parallel_size=ranks)
    assert graph_divergence(graph, model) < 2e-4


@pytest.mark.parametrize("plain", [["in_proj_a", "in_proj_b"], ["in_proj_z", "out_proj"]])
def test_a_checkpoint_may_leave_any_projection_unquantised(tmp_path, plain):
    model = save_published(tmp_path, "qwen3_5", tie_word_embeddings=False)
    save_compressed(tmp_path, "W8A8", model, ignore=["visual", "embed", "lm_head", *plain])
    assert_exports_as(tmp_path, model)


def test_quantize_is_verified_with_the_same_rounding(tmp_path):
    save_published(tmp_path, "qwen3_5")
    with LLM(export(tmp_path, tmp_path / "bundle", quantize="int8", verify=True)) as llm:
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
        with pytest.raises(EngineboxError, match="qwen3_5"):
            llm.chat([{"role": "user", "content": [image]}])


@pytest.mark.parametrize(
    "key, value",
    [
        ("output_gate_type", "sigmoid"),
        ("attn_output_gate", False),
        ("hidden_act", "gelu"),
        ("linear_num_key_heads", 4),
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
