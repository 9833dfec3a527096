"""The families, and the config switches that their published sizes use."""

from .checkpoints import SETTINGS


def _rope(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 10000.0, **parameters}}


_TRAINED = {"original_max_position_embeddings": 32}

VARIANTS = {model_type: (model_type, {}) for model_type in SETTINGS} | {
    "llama-biased-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-linear": ("llama", _rope("linear", factor=4.0)),
    "llama-llama3": (
        "llama",
        _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_TRAINED),
    ),
    "qwen2-yarn": ("qwen2", _rope("yarn", factor=8.0, **_TRAINED)),
    "qwen2-windowed": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3-yarn-mscale": (
        "qwen3",
        _rope("yarn", factor=8.0, mscale=0.7, mscale_all_dim=1.0, truncate=False, **_TRAINED),
    ),
    "phi3-longrope": (
        "phi3",
        _TRAINED
        | _rope(
            "longrope", short_factor=[1.0, 1.1, 1.2], long_factor=[1.5, 4.0, 9.0], partial_rotary_factor=0.5
        ),
    ),
    "gemma3-linear": ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gpt2-scaled-by-layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 100}),
    "gpt_neox-sequential": (
        "gpt_neox",
        {"use_parallel_residual": False, "hidden_act": "gelu_fast", "rotary_pct": 1.0},
    ),
    "opt-350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 40}),
    "bloom-8-heads": ("bloom", {"n_head": 8, "hidden_size": 64}),
    "mpt-clipped": ("mpt", {"attn_config": {"clip_qkv": 1.0, "softmax_scale": 0.2}}),
}
