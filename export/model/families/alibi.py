"""BLOOM and MPT, which mark position with a bias that grows with distance."""

from __future__ import annotations

import math
from typing import Any

from ..names import WeightNames
from ..spec import Layer, Mlp
from .common import Model, require
from .gpt import gpt_attention, gpt_like

# BLOOM's config names no limit; this is the length that it was trained on.
_BLOOM_POSITIONS = 2048


def slopes(heads: int, steepest: float = 8) -> tuple[float, ...]:
    """ALiBi's slope for each head: a geometric series that falls to 2 ** -steepest.

    If the head count is not a power of two, the series is that of the next power of two. The heads take every
    second slope of it first, and then those between.
    """
    count = 2 ** math.ceil(math.log2(heads))
    series = [2 ** (-steepest * (index + 1) / count) for index in range(count)]
    return tuple(series if count == heads else (series[1::2] + series[::2])[:heads])


def bloom(config: Any) -> Model:
    require(config, "apply_residual_connection_post_layernorm", False)
    if config.pretraining_tp > 1:
        require(config, "slow_but_exact", False)  # with it, transformers drops two biases
    attention = gpt_attention(config, alibi_slopes=slopes(config.n_head))
    mlp = Mlp(size=4 * config.hidden_size, activation="gelu_tanh", gated=False, bias=True)
    spec = gpt_like(
        config,
        max_positions=getattr(config, "seq_length", None) or _BLOOM_POSITIONS,
        layers=(Layer(attention, mlp),) * config.num_hidden_layers,
        norm_epsilon=config.layer_norm_epsilon,
        embedding_norm=True,
    )
    names = WeightNames(
        embedding="word_embeddings",
        embedding_norm="word_embeddings_layernorm",
        final_norm="ln_f",
        layer="h.{}",
        attention_norm="input_layernorm",
        qkv=("self_attention.query_key_value",),
        attention_output="self_attention.dense",
        mlp_norm="post_attention_layernorm",
        mlp_input=("mlp.dense_h_to_4h",),
        mlp_output="mlp.dense_4h_to_h",
        qkv_by_head=True,
    )
    return spec, names


def respell_mpt(stored: dict[str, Any]) -> dict[str, Any]:
    """MPT's own code takes 6 and 6.0 alike, where transformers' class insists on one of them."""
    attention = dict(stored.get("attn_config") or {})
    attention.pop("attn_pdrop", None)  # only training drops anything
    for key in ("clip_qkv", "softmax_scale"):
        if attention.get(key) is not None:
            attention[key] = float(attention[key])
    respelt: dict[str, Any] = stored | {"attn_config": attention}
    if "embedding_fraction" in respelt:
        respelt["embedding_fraction"] = float(respelt["embedding_fraction"])
    for section, key in ((attention, "alibi_bias_max"), (respelt, "expansion_ratio")):
        if isinstance(section.get(key), float) and section[key].is_integer():
            section[key] = int(section[key])
    return respelt


def mpt(config: Any) -> Model:
    attention = config.attn_config
    require(config, "norm_type", "low_precision_layernorm", "layernorm")
    for key in ("logit_scale", "final_logit_softcapping", "block_overrides"):
        require(config, key, None)
    require(attention, "attn_logit_softcapping", None)
    require(config, "ffn_config", None, {"ffn_type": "mptmlp"}, {"ffn_type": "mptmlp", "fc_type": "torch"})
    require(attention, "attn_type", "multihead_attention")
    require(attention, "alibi", True)
    require(attention, "sliding_window_size", -1)
    for switch in ("prefix_lm", "qk_ln", "qk_gn", "rope"):
        require(attention, switch, False)

    biased = not config.no_bias
    mixer = gpt_attention(
        config,
        biased,
        scale=attention.softmax_scale or (config.d_model // config.n_heads) ** -0.5,
        alibi_slopes=slopes(config.n_heads, attention.alibi_bias_max),
        qkv_clip=attention.clip_qkv or None,
    )
    mlp = Mlp(size=int(config.expansion_ratio * config.d_model), activation="gelu", gated=False, bias=biased)
    spec = gpt_like(
        config,
        max_positions=config.max_seq_len,
        layers=(Layer(mixer, mlp),) * config.n_layers,
        norm_epsilon=getattr(config, "norm_eps", config.layer_norm_epsilon),
        norm_bias=biased,
    )
    names = WeightNames(
        embedding="wte",
        final_norm="norm_f",
        layer="blocks.{}",
        attention_norm="norm_1",
        qkv=("attn.Wqkv",),
        attention_output="attn.out_proj",
        mlp_norm="norm_2",
        mlp_input=("ffn.up_proj",),
        mlp_output="ffn.down_proj",
    )
    return spec, names
