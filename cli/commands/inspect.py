"""`enginebox inspect`: prints a model's shape, and forecasts the memory and disk that it needs."""

from __future__ import annotations

from collections import Counter

from ...export.room import build_memory_bytes, bundle_disk_bytes
from ...runtime.backends.cpu import pool
from ...runtime.backends.kv_layout import kv_layout
from ...runtime.backends.kv_room import long_sequences_text
from ...runtime.backends.state_pool import slot_bytes
from ...runtime.backends.tensorrt import sizing
from ...runtime.bundle.bundle import REFERENCE_LOGITS, Bundle
from ...runtime.bundle.manifest import BLOCK_SIZE, SHARED_CACHE, Geometry
from ...runtime.options import Capacity, EngineOptions
from ...trt_plugins.probe import gpu_at_hand
from ..models.bundle_settings import named_bundle
from ..models.fit import Card, cpu_misfit, gpu_capacity, gpu_misfit, smallest_size
from ..models.forecast import (
    ModelFacts,
    activation_bytes,
    adapter_bytes,
    describe_model,
    print_table,
    size_text,
)
from ..models.targets import forecast_arch
from ..settings.fields import Settings

_COMMON_CARDS_GIB = (8, 16, 24, 48, 80)


def run(settings: Settings) -> None:
    facts, options = describe_model(settings), settings.engine_options()
    geometry = facts.geometry
    rows = {
        "Model": f"{settings.model} ({facts.kind}, type {facts.model_type})",
        "Shape": (
            f"{geometry.num_layers} layers, {geometry.num_heads} heads of {geometry.head_dim}, "
            f"{geometry.num_kv_heads} KV heads{_on_each_rank(facts)}, vocabulary {geometry.vocab_size}"
        ),
        **_other_head_rows(geometry),
        **_routing_rows(geometry),
        **_pooling_rows(facts),
        **_window_rows(geometry),
        **_state_rows(facts),
        "Context length": f"{options.context_length(geometry)} tokens",
        "Target": facts.target,
        "Weights": f"{size_text(facts.weight_bytes)} in {facts.dtype}",
        **_rank_rows(facts),
        **_adapter_rows(facts, options),
    }
    rows.update(
        _cpu_rows(facts, options)
        if facts.target == "cpu"
        else _gpu_rows(facts, options, forecast_arch(settings))
    )
    folder = named_bundle(settings)
    if folder and facts.engine:
        rows["Reference logits"] = (
            "stored, so the engine is checked on its first load"
            if REFERENCE_LOGITS in Bundle.read(folder).manifest.files
            else "none, so the engine cannot be checked; exporting the checkpoint again adds them"
        )
    print_table(rows)


def _on_each_rank(facts: ModelFacts) -> str:
    return " on each rank" if facts.ranks > 1 else ""


def _pooling_rows(facts: ModelFacts) -> dict[str, str]:
    pooling = facts.pooling
    if pooling is None:
        return {}
    if facts.task == "score":
        return {"Task": "scores pairs of texts"}
    return {"Task": f"makes embeddings of {pooling.size} values, pooled by {' and '.join(pooling.modes)}"}


def _rank_rows(facts: ModelFacts) -> dict[str, str]:
    if facts.ranks == 1:
        return {}
    return {"Ranks": str(facts.ranks), "Weights by rank": ", ".join(map(size_text, facts.rank_bytes))}


def _adapter_rows(facts: ModelFacts, options: EngineOptions) -> dict[str, str]:
    if facts.lora is None:
        return {}
    rows = {"LoRA adapters": f"{facts.lora.max_loras} in a batch, of rank {facts.lora.max_rank} at most"}
    if size := adapter_bytes(facts, options):
        rows["Memory for adapters"] = f"up to {size_text(size)}{_on_each_rank(facts)}"
    return rows


def _other_head_rows(geometry: Geometry) -> dict[str, str]:
    """The layers that "Shape" does not describe."""
    specs, layers = geometry.cache_specs, geometry.num_layers
    layers_with = Counter((spec.num_kv_heads, spec.head_dim) for spec in specs if spec.head_dim)
    del layers_with[geometry.num_kv_heads, geometry.head_dim]
    parts = [
        f"{heads} of {size} in {count} of {layers} layers" for (heads, size), count in layers_with.items()
    ]
    sharing = sum(spec.kind == SHARED_CACHE for spec in specs)
    if sharing and not geometry.whole_inputs:  # an encoder's layers share only the memory
        parts.append(f"none in {sharing} of {layers} layers, which read an earlier layer's")
    return {"Other KV heads": "; ".join(parts)} if parts else {}


def _routing_rows(geometry: Geometry) -> dict[str, str]:
    routing = f"{geometry.experts_per_token} of {geometry.num_experts} experts for each token"
    return {"Routing": routing} if geometry.num_experts else {}


def _window_rows(geometry: Geometry) -> dict[str, str]:
    layers_with = Counter(spec.window for spec in geometry.cache_specs if spec.window)
    parts = [
        f"{window} tokens in {count} of {geometry.num_layers} layers" for window, count in layers_with.items()
    ]
    return {"Sliding window": ", ".join(parts)} if parts else {}


def _state_rows(facts: ModelFacts) -> dict[str, str]:
    geometry = facts.geometry
    layers = f"{len(geometry.state_sizes)} of {geometry.num_layers} layers"
    size = slot_bytes(geometry)
    return (
        {"Recurrent state": f"{size_text(size)} a sequence{_on_each_rank(facts)}, in {layers}"}
        if size
        else {}
    )


def _fit_rows(geometry: Geometry, capacity: Capacity, where: str = "") -> dict[str, str]:
    """What a count of tokens does not tell."""
    rows = {}
    if any(capacity.windows):
        rows[f"With windows{where}"] = long_sequences_text(capacity)
    if capacity.num_state_slots:
        size = size_text(capacity.num_state_slots * slot_bytes(geometry))
        rows[f"Sequences at once{where}"] = f"{capacity.max_running}, with {size} for states and snapshots"
    return rows


def _cpu_rows(facts: ModelFacts, options: EngineOptions) -> dict[str, str]:
    dtype = pool.pool_dtype(facts.dtype, options.kv_cache_dtype)
    taken = facts.weight_bytes + facts.ranks * adapter_bytes(facts, options)
    capacity = pool.pool_capacity(facts.geometry, dtype, options, taken, facts.ranks)
    block_bytes = pool.block_bytes(kv_layout(facts.geometry, capacity.max_model_len), dtype)
    blocks = capacity.num_blocks
    misfit, each = cpu_misfit(facts), _on_each_rank(facts)
    return {
        "KV per token": f"{size_text(block_bytes // BLOCK_SIZE)} in {dtype}{each}",
        "Tokens that fit": f"{blocks * BLOCK_SIZE} in a KV cache of {size_text(blocks * block_bytes)}{each}",
        **_fit_rows(facts.geometry, capacity),
        **({"Warning": misfit} if misfit else {}),
    }


def _gpu_rows(facts: ModelFacts, options: EngineOptions, arch: str | None) -> dict[str, str]:
    gpu = gpu_at_hand()
    if gpu and gpu.arch != arch:
        gpu = None  # the forecast is for another machine
    engine = facts.engine
    arch = arch or (engine.gpu_arch if engine else None)
    dtype = sizing.cache_dtype(facts.dtype, arch, options.kv_cache_dtype)
    limits = sizing.forecast_limits(facts.geometry, options)
    token_bytes = sizing.token_bytes(facts.geometry, dtype, limits.max_model_len)
    experts = sum(facts.rank_expert_bytes)
    largest_engine = facts.rank_bytes[0] - facts.rank_expert_bytes[0]
    disk = bundle_disk_bytes(facts.weight_bytes - experts, experts)
    rows = {
        **({"Experts": f"{size_text(experts)} of the weights, outside the engine"} if experts else {}),
        "KV per token": f"{size_text(token_bytes)} in {dtype}{_on_each_rank(facts)}",
        "Activations": f"about {size_text(activation_bytes(facts))}{_on_each_rank(facts)}",
        "Host memory to build": f"about {size_text(build_memory_bytes(largest_engine))}",
        "Disk for the bundle": f"about {size_text(disk)}",
    }
    if engine:
        rows["Engine"] = engine.platform

    cards = [Card.of(gpu)] if gpu else [Card(f"{size} GiB", size << 30) for size in _COMMON_CARDS_GIB]
    for card in cards:
        if capacity := gpu_capacity(facts, options, card):
            rows[f"Tokens that fit ({card.name})"] = f"about {capacity.num_blocks * BLOCK_SIZE}"
            rows.update(_fit_rows(facts.geometry, capacity, f" ({card.name})"))
        else:
            rows[f"Tokens that fit ({card.name})"] = "none: there is too little memory"
    if not facts.is_bundle:
        for card in cards:
            size = smallest_size(facts, options, card)
            rows[f"Smallest size that fits ({card.name})"] = (
                f"--tensor-parallel-size {size}" if size else "none, with a full context"
            )
    if gpu and (misfit := gpu_misfit(facts, options, cards[0])):
        rows["Warning"] = misfit
    return rows
