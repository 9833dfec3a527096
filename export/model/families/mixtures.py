"""Mixtures of experts whose attention is Llama's, but for a switch or two."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ....runtime.errors import EngineboxError
from ..names import ExpertNames
from ..spec import DecoderSpec, Experts, Mlp, Routing, SwigluClamp
from .common import Model, activation, with_attention
from .granite import with_multipliers
from .llama import NAMES, llama_like, with_attention_bias

_USUAL = ExpertNames()


def with_experts(
    spec: DecoderSpec, experts: Experts, is_sparse: Callable[[int], bool] = lambda _: True
) -> DecoderSpec:
    """The same model, with `experts` as the feed-forward of each layer for whose number `is_sparse` holds."""
    check_experts(experts)
    layers = [
        replace(layer, feed_forward=experts) if is_sparse(index) else layer
        for index, layer in enumerate(spec.layers)
    ]
    return replace(spec, layers=tuple(layers))


def mixtral(config: Any) -> Model:
    names = ExpertNames(
        router=("block_sparse_moe.gate", *_USUAL.router),
        separate=(_separate("block_sparse_moe", "w1", "w3", "w2"), *_USUAL.separate),
    )
    spec = with_experts(llama_like(config, config.sliding_window), _plain_experts(config))
    return spec, replace(NAMES, experts=names)


def qwen3_moe(config: Any) -> Model:
    spec = with_attention(
        with_attention_bias(llama_like(config, config.sliding_window), config), qk_norm=True
    )
    return with_qwen_experts(spec, config, qwen_experts(config, config.norm_topk_prob)), NAMES


def qwen_experts(config: Any, renormalise: bool) -> Experts:
    return Experts(
        count=config.num_experts,
        size=config.moe_intermediate_size,
        activation=activation(config, "hidden_act"),
        routing=Routing(top_k=config.num_experts_per_tok, renormalise=renormalise),
    )


def with_qwen_experts(spec: DecoderSpec, config: Any, experts: Experts) -> DecoderSpec:
    """In the layers that Qwen's configs make sparse, which may be none."""
    if config.decoder_sparse_step < 1:
        raise EngineboxError("decoder_sparse_step must be positive.")

    def is_sparse(layer: int) -> bool:
        return layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0

    return with_experts(spec, experts, is_sparse) if experts.count else spec


def granitemoe(config: Any) -> Model:
    names = ExpertNames(
        router=("block_sparse_moe.router.layer", "block_sparse_moe.router"),
        separate=(_separate("block_sparse_moe", "gate_proj", "up_proj", "down_proj"),),
        fused=(
            ("block_sparse_moe.input_linear", "block_sparse_moe.output_linear"),
            ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
        ),
    )
    spec = with_multipliers(with_attention_bias(llama_like(config), config), config)
    return with_experts(spec, _plain_experts(config)), replace(NAMES, experts=names)


def glm4_moe(config: Any) -> Model:
    spec = llama_like(config, partial_rotary=True)
    spec = with_attention(spec, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm)
    size, kind = config.moe_intermediate_size, activation(config, "hidden_act")
    routing = Routing(
        top_k=config.num_experts_per_tok,
        scoring="sigmoid",
        renormalise=config.norm_topk_prob,
        correction_bias=True,
        groups=config.n_group,
        top_groups=config.topk_group,
        scale=config.routed_scaling_factor,
    )
    shared = Mlp(size=size * config.n_shared_experts, activation=kind, gated=True)
    experts = Experts(
        count=config.n_routed_experts,
        size=size,
        activation=kind,
        routing=routing,
        shared=shared if shared.size else None,
    )
    names = ExpertNames(
        shared_input=("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
        shared_output="mlp.shared_experts.down_proj",
    )
    # The layers that predict further tokens are numbered on from the model's own.
    extra_layers = range(len(spec.layers), len(spec.layers) + config.num_mtp_layers)
    ignored = [NAMES.ignored, *(rf"layers\.{layer}\..*" for layer in extra_layers)]
    if not shared.size:
        ignored.append(r".*\.shared_experts\..*")  # transformers saves them, empty
    spec = with_experts(spec, experts, lambda layer: layer >= config.first_k_dense_replace)
    return spec, replace(NAMES, experts=names, ignored="|".join(ignored))


def gpt_oss(config: Any) -> Model:
    if not config.swiglu_limit > 0:
        raise EngineboxError("swiglu_limit must be positive.")
    experts = replace(
        _plain_experts(config),
        routing=Routing(top_k=config.num_experts_per_tok, bias=True),
        clamp=SwigluClamp(config.swiglu_limit, config.swiglu_alpha),
        bias=True,
    )
    spec = with_attention(with_attention_bias(llama_like(config, config.sliding_window), config), sinks=True)
    names = ExpertNames(router=("mlp.router",), transposed=True, interleaved=True)
    return replace(with_experts(spec, experts), overflows_float16=True), replace(NAMES, experts=names)


def _plain_experts(config: Any) -> Experts:
    return Experts(
        count=config.num_local_experts,
        size=config.intermediate_size,
        activation=activation(config, "hidden_act"),
        routing=Routing(top_k=config.num_experts_per_tok),
    )


def _separate(block: str, gate: str, up: str, down: str) -> tuple[str, str, str]:
    prefix = block + ".experts.{}."
    return prefix + gate, prefix + up, prefix + down


def check_experts(experts: Experts) -> None:
    routing = experts.routing
    if min(experts.count, experts.size) < 1:
        raise EngineboxError("the number and the size of the experts must be positive.")
    if not 1 <= routing.top_groups <= routing.groups:
        raise EngineboxError("topk_group must be between 1 and n_group.")
    if routing.groups > 1 and (experts.count % routing.groups or experts.count < 2 * routing.groups):
        raise EngineboxError("n_group must divide the experts into equal groups of two or more.")
    available = experts.count // routing.groups * routing.top_groups
    if not 1 <= routing.top_k <= available:
        raise EngineboxError(
            f"each token is to have {routing.top_k} experts, but it must be between 1 and the {available} that "
            "it can choose from."
        )
