"""Configs in the forms that models were published in, which a current transformers no longer writes."""

import json

import pytest

from enginebox.runtime.bundle.bundle import Bundle

from support.checkpoints import GRANITE_MULTIPLIERS, VOCAB_SIZE, save_published
from support.oracle import assert_exports_as

LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
GROUPED = LLAMA | {"num_key_value_heads": 2}
TRAINED = {"original_max_position_embeddings": 32}
LONG_AND_SHORT = {"short_factor": [1, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1, 2, 3, 5, 8, 13]}
GEMMA = GROUPED | {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 20}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MISTRAL3 = {
    "text_config": GROUPED
    | {"model_type": "mistral", "vocab_size": VOCAB_SIZE, "head_dim": 16}
    | {"rope_theta": 1e9, "sliding_window": None},
    "vision_config": VISION | {"model_type": "pixtral", "head_dim": 8, "image_size": 28, "patch_size": 14},
}

CONFIGS = {
    "llama-2": ("llama", LLAMA | {"pretraining_tp": 2, "rope_scaling": None}),
    "codellama": ("llama", LLAMA | {"rope_theta": 1000000}),
    "llama-linear": ("llama", LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama-3.1": (
        "llama",
        GROUPED
        | {"rope_theta": 500000.0}
        | {
            "rope_scaling": TRAINED
            | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        },
    ),
    "ministral": (
        "mistral",
        GROUPED
        | {"head_dim": 16, "sliding_window": 20, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen-1.5": (
        "qwen2",
        GROUPED | {"sliding_window": 20, "use_sliding_window": False, "max_window_layers": 1},
    ),
    "qwen-2.5-yarn": ("qwen2", GROUPED | {"rope_scaling": TRAINED | {"type": "yarn", "factor": 8.0}}),
    "phi-3-4k": ("phi3", LLAMA | {"sliding_window": 20, "rope_scaling": None}),
    "phi-3-su": ("phi3", LLAMA | TRAINED | {"rope_scaling": LONG_AND_SHORT | {"type": "su"}}),
    "phi-3-longrope": ("phi3", LLAMA | TRAINED | {"rope_scaling": LONG_AND_SHORT | {"type": "longrope"}}),
    "gemma-2": ("gemma2", GEMMA | {"hidden_act": "gelu_pytorch_tanh", "sliding_window_size": 20}),
    "gemma-3-1b": (
        "gemma3_text",
        GEMMA | {"sliding_window_pattern": 2, "rope_local_base_freq": 100, "rope_theta": 1000000},
    ),
    "granite-4.0": (
        "granitemoehybrid",
        GROUPED
        | GRANITE_MULTIPLIERS
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "mamba_n_heads": 8}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 80},
    ),
    "pythia": ("gpt_neox", LLAMA | {"rotary_pct": 0.5, "rotary_emb_base": 500}),
    "bloom": (
        "bloom",
        {"n_embed": 48, "n_layer": 2, "num_attention_heads": 6, "pretraining_tp": 4, "offset_alibi": 100},
    ),
    "mistral-3": ("mistral3", MISTRAL3 | {"tie_word_embeddings": False}),
    "mistral-3-tied": ("mistral3", MISTRAL3),
    "gemma-3-with-vision": (
        "gemma3",
        {
            "text_config": GEMMA
            | {"model_type": "gemma3_text", "vocab_size": VOCAB_SIZE, "sliding_window_pattern": 2}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            "vision_config": VISION | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
            "mm_tokens_per_image": 4,
            "eos_token_id": [1, 106],
        },
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_matches_transformers(tmp_path, name):
    assert_exports_as(tmp_path, save_published(tmp_path, *CONFIGS[name]), verify=True)


def test_a_stored_head_is_used_though_the_wrapper_does_not_say_that_it_is_untied(tmp_path):
    model = save_published(tmp_path, *CONFIGS["mistral-3"])
    (tmp_path / "config.json").write_text(json.dumps(MISTRAL3 | {"model_type": "mistral3"}))
    assert_exports_as(tmp_path, model)


def test_a_wrappers_end_tokens_are_kept(tmp_path):
    bundle = assert_exports_as(tmp_path, save_published(tmp_path, *CONFIGS["gemma-3-with-vision"]))
    assert Bundle.open(bundle).manifest.generation.eos_token_ids == [1, 106]


def test_mpts_own_config_is_read_and_its_code_is_not_run(tmp_path):
    sizes = {"d_model": 48, "n_heads": 6, "n_layers": 2, "max_seq_len": 256}
    model = save_published(tmp_path, "mpt", sizes | {"attn_config": {"clip_qkv": 1.0}})
    attention = {"alibi": True, "alibi_bias_max": 8, "attn_impl": "triton", "attn_pdrop": 0.1, "clip_qkv": 1}
    own = {
        "model_type": "mpt",
        "auto_map": {"AutoConfig": "remote.MPTConfig", "AutoModelForCausalLM": "remote.MPTForCausalLM"},
        "attn_config": attention | {"softmax_scale": None, "prefix_lm": False, "qk_ln": False},
        "init_config": {"name": "kaiming_normal_", "init_std": 0.02},
        "embedding_fraction": 1,
        "expansion_ratio": 4.0,
        "learned_pos_emb": True,
        "no_bias": True,
        "torch_dtype": "bfloat16",
        "verbose": 0,
        "vocab_size": VOCAB_SIZE,
    }
    (tmp_path / "config.json").write_text(json.dumps(sizes | own))
    (tmp_path / "remote.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert_exports_as(tmp_path, model, verify=True)
    assert not (tmp_path / "ran").exists()
