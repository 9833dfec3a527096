"""GPT-2, GPT-NeoX and OPT: layer norms, biases and an ungated MLP."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..names import WeightNames
from ..rotary import rotary_from, scaled_positions
from ..spec import Attention, DecoderSpec, Layer, Mlp
from .common import Model, activation, require


def gpt_attention(config: Any, biased: bool = True, **changes: Any) -> Attention:
    """Attention with a KV head for every query head."""
    head_dim = config.hidden_size // config.num_attention_heads
    usual = Attention(
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_attention_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        qkv_bias=biased,
        output_bias=biased,
    )
    return replace(usual, **changes)


def gpt_like(config: Any, norm_bias: bool = True, **fields: Any) -> DecoderSpec:
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        norm="layer",
        norm_bias=norm_bias,
        tied_head=config.tie_word_embeddings,
        **fields,
    )


def gpt2(config: Any) -> Model:
    require(config, "add_cross_attention", False)
    scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
    divisors = [index + 1 if config.scale_attn_by_inverse_layer_idx else 1 for index in range(config.n_layer)]
    mlp_size = config.n_inner or 4 * config.n_embd
    mlp = Mlp(size=mlp_size, activation=activation(config, "activation_function"), gated=False, bias=True)
    spec = gpt_like(
        config,
        max_positions=config.n_positions,
        layers=tuple(Layer(gpt_attention(config, scale=scale / divisor), mlp) for divisor in divisors),
        norm_epsilon=config.layer_norm_epsilon,
        learned_positions=True,
    )
    names = WeightNames(
        embedding="wte",
        position_embedding="wpe",
        final_norm="ln_f",
        layer="h.{}",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_output="attn.c_proj",
        mlp_norm="ln_2",
        mlp_input=("mlp.c_fc",),
        mlp_output="mlp.c_proj",
        transposed=True,
        ignored=r"h\.\d+\.attn\.(bias|masked_bias)",
    )
    return spec, names


def gpt_neox(config: Any) -> Model:
    head_dim = config.hidden_size // config.num_attention_heads
    rotary = rotary_from(config.rope_parameters, head_dim, config.max_position_embeddings)
    attention = gpt_attention(config, biased=config.attention_bias, rotary=rotary)
    mlp = Mlp(
        size=config.intermediate_size, activation=activation(config, "hidden_act"), gated=False, bias=True
    )
    spec = gpt_like(
        config,
        max_positions=scaled_positions(config.rope_parameters, config.max_position_embeddings),
        layers=(Layer(attention, mlp),) * config.num_hidden_layers,
        norm_epsilon=config.layer_norm_eps,
        wiring="parallel" if config.use_parallel_residual else "pre",
    )
    names = WeightNames(
        embedding="embed_in",
        final_norm="final_layer_norm",
        lm_head=("embed_out", "lm_head"),
        layer="layers.{}",
        attention_norm="input_layernorm",
        qkv=("attention.query_key_value",),
        attention_output="attention.dense",
        mlp_norm="post_attention_layernorm",
        mlp_input=("mlp.dense_h_to_4h",),
        mlp_output="mlp.dense_4h_to_h",
        qkv_by_head=True,
        ignored=r"layers\.\d+\.attention\.(bias|masked_bias)|.*rotary_emb\.inv_freq",
    )
    return spec, names


def opt(config: Any) -> Model:
    require(config, "layer_norm_elementwise_affine", True)
    projected = config.word_embed_proj_dim != config.hidden_size
    biased = config.enable_bias
    mlp = Mlp(
        size=config.ffn_dim, activation=activation(config, "activation_function"), gated=False, bias=biased
    )
    spec = gpt_like(
        config,
        max_positions=config.max_position_embeddings,
        layers=(Layer(gpt_attention(config, biased), mlp),) * config.num_hidden_layers,
        norm_epsilon=1e-5,
        wiring="pre" if config.do_layer_norm_before else "post",
        final_norm=config.do_layer_norm_before and not config._remove_final_layer_norm,
        learned_positions=True,
        embedding_size=config.word_embed_proj_dim if projected else None,
    )
    names = WeightNames(
        embedding="embed_tokens",
        position_embedding="embed_positions",
        project_in="project_in",
        project_out="project_out",
        final_norm="final_layer_norm",
        layer="layers.{}",
        attention_norm="self_attn_layer_norm",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_output="self_attn.out_proj",
        mlp_norm="final_layer_norm",
        mlp_input=("fc1",),
        mlp_output="fc2",
        unused_position_rows=2,
        ignored="version",
    )
    return spec, names
