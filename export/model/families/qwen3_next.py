"""Qwen3-Next and Qwen3.5: mostly gated delta nets, with gated attention in every few layers."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

from ....runtime.errors import EngineboxError
from ..names import DeltaNetNames
from ..spec import DecoderSpec, Experts, GatedDeltaNet, Mlp
from . import llama
from .common import Model, require, with_attention
from .mixtures import qwen_experts, with_experts, with_qwen_experts
from .wrapper import wrapped

# The multi-token-prediction head only drafts tokens.
NAMES = replace(llama.NAMES, norm_offset=1.0, ignored=rf"{llama.NAMES.ignored}|mtp\..*")
_NEXT_NAMES = replace(
    NAMES,
    delta_net=DeltaNetNames(
        inputs=("linear_attn.in_proj_qkvz",), gates=("linear_attn.in_proj_ba",), by_key_head=True
    ),
)
# These share the frequencies out among time, height and width. For text, all three are the token's position.
_MULTIMODAL_ROTARY_KEYS = ("mrope_section", "mrope_interleaved")


def qwen3_5_text(config: Any) -> Model:
    return _hybrid(config), NAMES


def qwen3_5_moe_text(config: Any) -> Model:
    require(config, "norm_topk_prob", True)
    require(config, "mlp_only_layers", None, [])
    return with_experts(_hybrid(config), _experts(config, renormalise=True)), NAMES


def qwen3_next(config: Any) -> Model:
    return with_qwen_experts(_hybrid(config), config, _experts(config, config.norm_topk_prob)), _NEXT_NAMES


qwen3_5 = wrapped({"qwen3_5_text": qwen3_5_text}, "visual")
qwen3_5_moe = wrapped({"qwen3_5_moe_text": qwen3_5_moe_text}, "visual")


def _hybrid(config: Any) -> DecoderSpec:
    require(config, "hidden_act", "silu", "swish")
    require(config, "output_gate_type", None, "silu", "swish")
    require(config, "attn_output_gate", True)
    if "full_attention" not in config.layer_types:
        raise EngineboxError("layer_types has no full_attention, and a model needs at least one such layer.")
    spec = llama.llama_like(_with_only_attention(config), partial_rotary=True)
    spec = with_attention(llama.with_attention_bias(spec, config), qk_norm=True, output_gate=True)
    delta_net = _delta_net(config)
    layers = [
        replace(layer, mixer=delta_net) if kind == "linear_attention" else layer
        for kind, layer in zip(config.layer_types, spec.layers, strict=True)
    ]
    return replace(spec, layers=tuple(layers))


def _with_only_attention(config: Any) -> Any:
    """The config as `llama_like` takes it."""
    if unknown := set(config.layer_types) - {"linear_attention", "full_attention"}:
        raise EngineboxError(f"layer_types has '{min(unknown)}', which is not supported.")
    plain = copy.copy(config)
    plain.layer_types = ["full_attention"] * len(config.layer_types)
    plain.intermediate_size = getattr(config, "intermediate_size", None) or 0
    plain.rope_parameters = {
        key: value for key, value in config.rope_parameters.items() if key not in _MULTIMODAL_ROTARY_KEYS
    }
    return plain


def _delta_net(config: Any) -> GatedDeltaNet:
    net = GatedDeltaNet(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
        epsilon=config.rms_norm_eps,
    )
    if min(net.key_heads, net.value_heads, net.key_dim, net.value_dim) < 1 or net.taps < 2:
        raise EngineboxError("the linear_* sizes must be positive, and linear_conv_kernel_dim at least 2.")
    if net.value_heads % net.key_heads:
        raise EngineboxError("linear_num_key_heads must divide linear_num_value_heads.")
    return net


def _experts(config: Any, renormalise: bool) -> Experts:
    shared = Mlp(size=config.shared_expert_intermediate_size, activation="silu", gated=True)
    return replace(qwen_experts(config, renormalise), shared=shared, shared_gate=True)
