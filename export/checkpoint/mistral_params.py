"""Mistral's own layout: params.json in the words of config.json, and the names of its tensors."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...runtime.errors import EngineboxError
from ..model.names import ExpertNames, WeightNames
from .files import read_json

_EXPERT = "feed_forward.experts.{}"

NAMES = WeightNames(
    embedding="tok_embeddings",
    final_norm="norm",
    lm_head=("output",),
    layer="layers.{}",
    attention_norm="attention_norm",
    qkv=("attention.wq", "attention.wk", "attention.wv"),
    attention_output="attention.wo",
    mlp_norm="ffn_norm",
    mlp_input=("feed_forward.w1", "feed_forward.w3"),
    mlp_output="feed_forward.w2",
    experts=ExpertNames(
        router=("feed_forward.gate",), separate=((f"{_EXPERT}.w1", f"{_EXPERT}.w3", f"{_EXPERT}.w2"),)
    ),
    interleaved_rotary=True,
    in_adapters=(
        *((f"attention.w{letter}", f"self_attn.{letter}_proj") for letter in "qkvo"),
        ("feed_forward.w1", "mlp.gate_proj"),
        ("feed_forward.w3", "mlp.up_proj"),
        ("feed_forward.w2", "mlp.down_proj"),
    ),
    # The last two are an adapter's names for them.
    vision=r"(vision_encoder|vision_language_adapter|patch_merger|pre_mm_projector_norm|vision_tower|multi_modal_projector)\..*",
)

_REQUIRED = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "vocab_size": "vocab_size",
}
_OPTIONAL = {
    "head_dim": "head_dim",
    "activation": "hidden_act",
    "tied_embeddings": "tie_word_embeddings",
    "dtype": "dtype",
    "max_seq_len": "max_position_embeddings",
    "max_position_embeddings": "max_position_embeddings",
    "quantization": "quantization_config",
    "quantization_config": "quantization_config",
}
_YARN = {
    "factor": "factor",
    "original_max_position_embeddings": "original_max_position_embeddings",
    "beta": "beta_fast",
    "alpha": "beta_slow",
}
_NO_EFFECT_ON_TEXT = ("vision_encoder", "multimodal", "image_token_id", "max_batch_size")
_NEUTRAL_VALUES = {"causal": True, "model_type": "transformer", "use_biases": False}

# Older files name no limit, and every model published that way takes at least this.
_USUAL_POSITIONS = 32768


def read_params(file: Path) -> dict[str, Any]:
    """The config.json of the same model."""
    params = {key: value for key, value in read_json(file).items() if value is not None}
    config: dict[str, Any] = {
        "model_type": "mistral",
        "dtype": "bfloat16",
        "max_position_embeddings": _positions_beside(file),
    }
    if "kv_lora_rank" in params:
        raise EngineboxError(f"{file} describes a model with latent attention, which is not supported.")
    missing = [key for key in _REQUIRED if key not in params]
    if missing:
        raise EngineboxError(
            f"{file} lacks {', '.join(missing)}. Only Mistral's models are read in this layout; "
            "for others, use the checkpoint that has a config.json."
        )
    for key, name in (_REQUIRED | _OPTIONAL).items():
        if key in params:
            config[name] = params.pop(key)

    config |= _windows(params.pop("sliding_window", None), config["num_hidden_layers"], file)
    # Only the first Mistral 7B, which has a window, was trained with the lower base.
    theta = params.pop("rope_theta", 1e4 if config["sliding_window"] else 1e6)
    config["rope_parameters"] = {"rope_theta": theta, **_scaling(params.pop("yarn", None), file)}
    if "llama_4_scaling" in params:
        config |= _ministral3(config, params.pop("llama_4_scaling"), file)
    elif "moe" in params and "layer_types" not in config:
        config |= _mixtral(params.pop("moe"), file)

    for key, value in params.items():
        if key not in _NO_EFFECT_ON_TEXT and value != _NEUTRAL_VALUES.get(key):
            raise _unsupported(file, key)
    return config


def _positions_beside(file: Path) -> int:
    beside = file.with_name("config.json")
    config = read_json(beside) if beside.is_file() else {}
    return (config.get("text_config") or config).get("max_position_embeddings", _USUAL_POSITIONS)


def _windows(window: Any, layers: int, file: Path) -> dict[str, Any]:
    """A list is a pattern that repeats over the layers, with null for a layer that sees everything."""
    if not isinstance(window, list):
        return {"sliding_window": window}
    sizes = set(window) - {None}
    if len(sizes) > 1 or not window or layers % len(window):
        raise EngineboxError(
            f"In {file}, sliding_window must hold one size, and nulls, in a pattern whose length divides n_layers."
        )
    kinds = ["full_attention" if size is None else "sliding_attention" for size in window]
    return {"sliding_window": next(iter(sizes), None), "layer_types": kinds * (layers // len(window))}


def _scaling(yarn: dict[str, Any] | None, file: Path) -> dict[str, Any]:
    if not yarn:
        return {"rope_type": "default"}
    scaling: dict[str, Any] = {"rope_type": "yarn"}
    for key, value in yarn.items():
        if key in _YARN:
            scaling[_YARN[key]] = float(value) if key != "original_max_position_embeddings" else value
        elif key != "apply_scale":
            raise _unsupported(file, f"yarn.{key}")
        elif not value:
            scaling["attention_factor"] = 1.0
    return scaling


def _ministral3(config: dict[str, Any], scaling: dict[str, Any], file: Path) -> dict[str, Any]:
    """Its config.json has one length for both YaRN and the queries' scaling."""
    length = "original_max_position_embeddings"
    if scaling.keys() != {"beta", length}:
        raise EngineboxError(f"In {file}, llama_4_scaling must have just beta and {length}.")
    rope = {length: scaling[length], "llama_4_scaling_beta": scaling["beta"]} | config["rope_parameters"]
    if rope[length] != scaling[length]:
        raise EngineboxError(f"In {file}, llama_4_scaling and yarn must have the same {length}.")
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return {"model_type": "ministral3", "head_dim": head_dim, "rope_parameters": rope}


def _mixtral(moe: dict[str, Any], file: Path) -> dict[str, Any]:
    if moe.keys() != {"num_experts", "num_experts_per_tok"}:
        raise EngineboxError(
            f"In {file}, moe must have just num_experts and num_experts_per_tok, as Mixtral's does. "
            "Use another checkpoint."
        )
    return {
        "model_type": "mixtral",
        "num_local_experts": moe["num_experts"],
        "num_experts_per_tok": moe["num_experts_per_tok"],
    }


def _unsupported(file: Path, key: str) -> EngineboxError:
    return EngineboxError(
        f"{file} sets {key}, which is not supported and could change the output. Use a checkpoint without it."
    )
