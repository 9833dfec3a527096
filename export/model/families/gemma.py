"""Gemma 2 and 3: a norm on both sides of each sublayer, and layers with and without a window."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from . import llama
from .common import Model, require, with_attention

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


def gemma3(config: Any) -> Model:
    require(config.text_config, "final_logit_softcapping", None)
    return llama.text_decoder_of(config, gemma3_text(config.text_config))
