"""Granite: a Llama with four multipliers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ....runtime.errors import EngineboxError
from ..spec import DecoderSpec
from . import llama
from .common import Model, require, with_attention, with_mlp


def with_multipliers(spec: DecoderSpec, config: Any) -> DecoderSpec:
    """The residual multiplier m needs no node. x + m f(norm(x)) is m times y + f(norm(m y)), where y = x / m.

    So the graph carries y. Only norms read it, and norm(m y) is norm(y) with an epsilon m squared times smaller.
    """
    for key in ("embedding_multiplier", "residual_multiplier", "logits_scaling"):
        if getattr(config, key) <= 0:
            raise EngineboxError(f"{key} must be positive.")
    return replace(
        with_attention(spec, scale=config.attention_multiplier),
        embedding_scale=config.embedding_multiplier / config.residual_multiplier,
        norm_epsilon=spec.norm_epsilon / config.residual_multiplier**2,
        logit_scale=1 / config.logits_scaling,
    )


def granite(config: Any) -> Model:
    spec, names = llama.llama(config)
    return with_multipliers(spec, config), names


def granitemoehybrid(config: Any) -> Model:
    """Granite 4.0's dense models share this type with the hybrids, and use neither its Mamba layers nor its experts."""
    if set(config.layer_types) != {"full_attention"}:
        raise EngineboxError(
            "layer_types asks for what enginebox lacks: Mamba layers. Use a Granite with no H in its name."
        )
    require(config, "num_local_experts", 0)
    require(config, "position_embedding_type", "rope")
    spec = llama.with_attention_bias(llama.llama_like(config), config)
    spec = with_mlp(spec, size=config.shared_intermediate_size)
    names = replace(
        llama.NAMES, mlp_input=("shared_mlp.input_linear",), mlp_output="shared_mlp.output_linear"
    )
    return with_multipliers(spec, config), names
