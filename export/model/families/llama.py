"""Llama, and the families that differ from it by a switch or two."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from typing import Any

from ....runtime.errors import EngineboxError
from ..names import WeightNames
from ..rotary import rotary_from, scaled_positions
from ..spec import Attention, DecoderSpec, Layer, Mlp, QueryScaling
from .common import Model, activation, require, with_attention, with_mlp
from .wrapper import wrapped

NAMES = WeightNames(
    embedding="embed_tokens",
    final_norm="norm",
    layer="layers.{}",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    query_norm="self_attn.q_norm",
    key_norm="self_attn.k_norm",
    attention_sinks="self_attn.sinks",
    attention_output="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_input=("mlp.gate_proj", "mlp.up_proj"),
    mlp_output="mlp.down_proj",
    ignored=r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)",
)


def llama_like(
    config: Any, window: int | None = None, activation_key: str = "hidden_act", partial_rotary: bool = False
) -> DecoderSpec:
    """`window` applies to the layers that the config calls sliding_attention, or to all if it names no types."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers

    ropes = {kind: config.rope_parameters.get(kind, config.rope_parameters) for kind in kinds}
    mlp = Mlp(size=config.intermediate_size, activation=activation(config, activation_key), gated=True)

    def layer(kind: str) -> Layer:
        if kind not in ("full_attention", "sliding_attention"):
            raise EngineboxError(f"layer_types has '{kind}', which is not supported.")
        if not partial_rotary and ropes[kind].get("partial_rotary_factor") not in (None, 1):
            raise EngineboxError(
                f"partial_rotary_factor is set, but a {config.model_type} rotates whole heads. "
                "Use a checkpoint without it."
            )
        attention = Attention(
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            rotary=rotary_from(ropes[kind], head_dim, config.max_position_embeddings),
            window=window if kind == "sliding_attention" else None,
        )
        return Layer(attention, mlp)

    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(map(layer, kinds)),
        # Gemma 3 scales only some layers, and its config states the scaled length already.
        max_positions=min(
            (scaled_positions(rope, config.max_position_embeddings) for rope in ropes.values()), default=0
        ),
        norm="rms",
        norm_epsilon=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
    )


def with_attention_bias(spec: DecoderSpec, config: Any) -> DecoderSpec:
    return with_attention(spec, qkv_bias=config.attention_bias, output_bias=config.attention_bias)


def llama(config: Any) -> Model:
    return with_mlp(with_attention_bias(llama_like(config), config), bias=config.mlp_bias), NAMES


def respell_mistral(stored: dict[str, Any]) -> dict[str, Any]:
    """transformers runs a Mistral whose layers differ, such as Ministral 8B, with another class."""
    if not stored.get("layer_types"):
        return stored
    head_dim = stored.get("head_dim") or stored["hidden_size"] // stored["num_attention_heads"]
    return stored | {"model_type": "ministral", "head_dim": head_dim}


def mistral(config: Any) -> Model:
    require(config, "llama_4_scaling", None)  # which vLLM would apply
    return llama_like(config, config.sliding_window), NAMES


def ministral3(config: Any) -> Model:
    require(config, "layer_types", None)
    config = copy.deepcopy(config)
    rope = config.rope_parameters
    rope.pop("max_position_embeddings", None)  # a copy of the config's own, which nothing reads
    beta, period = rope.pop("llama_4_scaling_beta", None), rope.get("original_max_position_embeddings")
    # vLLM's spelling of the same, which some configs have too.
    require(config, "llama_4_scaling", None, {"beta": beta, "original_max_position_embeddings": period})
    spec = llama_like(config, config.sliding_window)
    if not beta:
        return spec, NAMES
    if not isinstance(period, int) or period < 1:
        raise EngineboxError("llama_4_scaling_beta needs a positive original_max_position_embeddings.")
    factors = tuple(1 + beta * math.log1p(count) for count in range(spec.max_positions // period + 1))
    return with_attention(spec, query_scaling=QueryScaling(period, factors)), NAMES


mistral3 = wrapped(
    {"mistral": mistral, "ministral": mistral, "ministral3": ministral3},
    "vision_tower",
    "multi_modal_projector",
)


def smollm3(config: Any) -> Model:
    spec = llama_like(config, config.sliding_window)
    spec = with_mlp(with_attention_bias(spec, config), bias=config.mlp_bias)
    # Despite the name, a 1 in no_rope_layers marks a layer that does rotate.
    rotates = config.no_rope_layers
    if len(rotates) < len(spec.layers):
        raise EngineboxError("no_rope_layers must have an entry for each layer.")
    layers = tuple(
        layer if rotates[index] else replace(layer, mixer=replace(spec.attentions[index], rotary=None))
        for index, layer in enumerate(spec.layers)
    )
    return replace(spec, layers=layers), NAMES


def qwen2(config: Any) -> Model:
    return with_attention(llama_like(config, config.sliding_window), qkv_bias=True), NAMES


def qwen3(config: Any) -> Model:
    spec = with_attention_bias(llama_like(config, config.sliding_window), config)
    return with_attention(spec, qk_norm=True), NAMES


def phi3(config: Any) -> Model:
    names = replace(NAMES, qkv=("self_attn.qkv_proj",), mlp_input=("mlp.gate_up_proj",))
    return llama_like(config, config.sliding_window, partial_rotary=True), names
