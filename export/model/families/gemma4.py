"""Gemma 4: layers differ in their heads, and the last ones may read the keys and values of earlier ones."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ....runtime.errors import EngineboxError
from ..names import ExpertNames
from ..rotary import rotary_from
from ..spec import Attention, DecoderSpec, Experts, Layer, LayerEmbeddings, Mlp, Routing
from . import gemma
from .common import Model, activation, require
from .mixtures import check_experts
from .wrapper import wrapped

NAMES = replace(
    gemma.NAMES,
    norm_offset=0.0,
    layer_scalar="layer_scalar",
    experts=ExpertNames(
        router=("router.proj",),
        separate=tuple(
            (f"{expert}.gate_proj", f"{expert}.up_proj", f"{expert}.down_proj")
            for expert in ("experts.{}", "moe.experts.{}")
        ),
        fused=(("experts.gate_up_proj", "experts.down_proj"),),
        shared_input=("mlp.gate_proj", "mlp.up_proj"),
        shared_output="mlp.down_proj",
    ),
)


def gemma4_text(config: Any) -> Model:
    require(config, "use_bidirectional_attention", None, "vision")
    attentions = _attentions(config)
    spec = DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=config.max_position_embeddings,
        layers=tuple(Layer(attention, _feed_forward(config, attention)) for attention in attentions),
        norm="rms",
        norm_epsilon=config.rms_norm_eps,
        wiring="sandwich",
        tied_head=config.tie_word_embeddings,
        embedding_scale=config.hidden_size**0.5,
        layer_embeddings=_layer_embeddings(config),
        layer_scalars=True,
        logit_soft_cap=config.final_logit_softcapping,
        overflows_float16=True,
    )
    # Google's files hold key and value weights even for the layers that never compute any.
    sharing = [str(index) for index, attention in enumerate(attentions) if attention.kv_source is not None]
    unused = rf"layers\.({'|'.join(sharing)})\.self_attn\.[kv]_(proj|norm)\..*"
    return spec, replace(NAMES, ignored=f"{NAMES.ignored}|{unused}")


gemma4 = wrapped({"gemma4_text": gemma4_text}, "vision_tower", "audio_tower", "embed_vision", "embed_audio")
gemma4_unified = wrapped(
    {"gemma4_unified_text": gemma4_text}, "vision_embedder", "embed_vision", "embed_audio"
)


def _attentions(config: Any) -> list[Attention]:
    first_sharing = config.num_hidden_layers - config.num_kv_shared_layers
    attentions: list[Attention] = []
    last_of_kind: dict[str, int] = {}
    for index, kind in enumerate(config.layer_types):
        attention = _attention(config, index, kind)
        if index < first_sharing:
            last_of_kind[kind] = index
        elif kind in last_of_kind and attention == attentions[last_of_kind[kind]]:
            attention = replace(attention, kv_source=last_of_kind[kind], values_from_keys=False)
        else:
            raise EngineboxError(
                f"num_kv_shared_layers leaves layer {index} no earlier layer of its type and size to share "
                "keys and values with."
            )
        attentions.append(attention)
    return attentions


def _attention(config: Any, index: int, kind: str) -> Attention:
    if kind not in ("full_attention", "sliding_attention"):
        raise EngineboxError(f"layer_types has '{kind}', which is not supported.")
    sizes, rope = config.per_layer_config[index], config.rope_parameters[kind]
    if rope["rope_type"] != "proportional" and rope.get("partial_rotary_factor") not in (None, 1):
        raise EngineboxError("partial_rotary_factor is supported only with the rope_type 'proportional'.")
    return Attention(
        num_heads=config.num_attention_heads,
        num_kv_heads=sizes.num_key_value_heads,
        head_dim=sizes.head_dim,
        scale=1.0,
        rotary=rotary_from(rope, sizes.head_dim, config.max_position_embeddings),
        window=config.sliding_window if kind == "sliding_attention" else None,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=True,
        value_norm=True,
        values_from_keys=config.attention_k_eq_v and kind == "full_attention",
    )


def _feed_forward(config: Any, attention: Attention) -> Mlp | Experts:
    is_double = config.use_double_wide_mlp and attention.kv_source is not None
    size = config.intermediate_size * (2 if is_double else 1)
    mlp = Mlp(size=size, activation=activation(config, "hidden_activation"), gated=True)
    if not getattr(config, "enable_moe_block", False):
        return mlp
    for key in ("num_experts", "top_k_experts", "moe_intermediate_size"):
        if not getattr(config, key):
            raise EngineboxError(f"enable_moe_block needs {key}.")
    experts = Experts(
        count=config.num_experts,
        size=config.moe_intermediate_size,
        activation=mlp.activation,
        routing=Routing(top_k=config.top_k_experts, expert_scales=True),
        shared=mlp,
        own_norms=True,
    )
    check_experts(experts)
    return experts


def _layer_embeddings(config: Any) -> LayerEmbeddings | None:
    if not getattr(config, "hidden_size_per_layer_input", 0):
        return None
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise EngineboxError("vocab_size_per_layer_input must be at least vocab_size.")
    return LayerEmbeddings(
        size=config.hidden_size_per_layer_input,
        vocab_size=config.vocab_size_per_layer_input,
        activation=activation(config, "hidden_activation"),
    )
