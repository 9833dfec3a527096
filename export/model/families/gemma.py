"""Gemma 2 and 3: a norm on both sides of each sublayer, and layers with and without a window."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from . import llama
from .common import Model, require, with_attention
from .wrapper import wrapped

NAMES = replace(
    llama.NAMES,
    after_attention_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    after_mlp_norm="post_feedforward_layernorm",
    norm_offset=1.0,
)


def gemma2(config: Any) -> Model:
    require(config, "use_bidirectional_attention", False, None)
    spec = llama.llama_like(config, config.sliding_window, "hidden_activation")
    spec = llama.with_attention_bias(spec, config)
    spec = with_attention(
        spec, scale=config.query_pre_attn_scalar**-0.5, soft_cap=config.attn_logit_softcapping
    )
    spec = replace(
        spec,
        wiring="sandwich",
        embedding_scale=config.hidden_size**0.5,
        logit_soft_cap=config.final_logit_softcapping,
        overflows_float16=True,
    )
    return spec, NAMES


def gemma3_text(config: Any) -> Model:
    # No published Gemma 3 sets it, and transformers reads the key without applying it.
    require(config, "attn_logit_softcapping", None)
    spec, names = gemma2(config)
    return with_attention(spec, qk_norm=True), names


def _wrapped_gemma3_text(config: Any) -> Model:
    require(config, "final_logit_softcapping", None)  # transformers' wrapper does not apply it
    return gemma3_text(config)


gemma3 = wrapped({"gemma3_text": _wrapped_gemma3_text}, "vision_tower", "multi_modal_projector")
