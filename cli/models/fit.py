"""Whether a model fits a GPU's memory, and among how many ranks it would."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...export.checkpoint.locate import locate_config
from ...export.options import ExportOptions, spelled_arch
from ...runtime.backends.kv_room import longest_sequence
from ...runtime.backends.tensorrt import sizing
from ...runtime.bundle.bundle import Bundle
from ...runtime.errors import EngineboxError
from ...runtime.options import Capacity, EngineOptions
from ...runtime.util.machine import usable_memory
from ...trt_plugins.probe import GpuInfo, gpu_at_hand
from ..settings.fields import Settings
from .forecast import ModelFacts, activation_bytes, adapter_bytes, bundle_facts, checkpoint_facts, size_text

if TYPE_CHECKING:
    from ...export.checkpoint.config import ModelConfig

logger = logging.getLogger(__name__)

# Sizes that follow from a config may be a little too high.
_FORECAST_MARGIN = 0.95


@dataclass(frozen=True)
class Card:
    """A GPU to forecast for, which need not be in this machine."""

    name: str
    memory_bytes: int
    cuda_version: int | None = None

    @classmethod
    def of(cls, gpu: GpuInfo) -> Card:
        return cls(gpu.name, gpu.memory_bytes, gpu.cuda_version)


def gpu_capacity(facts: ModelFacts, options: EngineOptions, card: Card) -> Capacity | None:
    """None if there is no room for a KV cache. Rank 0 decides, because it has the most weights."""
    geometry, total = facts.geometry, card.memory_bytes
    dtype = "fp8" if options.kv_cache_dtype == "fp8" else facts.dtype
    limits = sizing.forecast_limits(geometry, options)
    used = facts.rank_bytes[0] + activation_bytes(facts) + adapter_bytes(facts, options)
    used += sizing.forecast_step_bytes(geometry, options, card.cuda_version)
    try:
        return sizing.with_pools(limits, geometry, dtype, options, used, total - used, total)
    except EngineboxError:
        return None


def smallest_size(facts: ModelFacts, options: EngineOptions, card: Card) -> int | None:
    """The fewest of these cards that hold a checkpoint's weights and a KV cache for one full context."""
    for resized in facts.at_every_size():
        capacity = gpu_capacity(resized, options, card)
        if capacity and longest_sequence(capacity) >= capacity.max_model_len:
            return resized.ranks
    return None


def gpu_misfit(facts: ModelFacts, options: EngineOptions, card: Card) -> str | None:
    """Why the model does not fit, and the way out. None if it does."""
    if gpu_capacity(facts, options, card):
        return None
    weights = f"{size_text(facts.rank_bytes[0])} of weights"
    if facts.ranks > 1:
        weights += f" on the first of {facts.ranks} ranks"
    cache = (
        "a KV cache" if options.kv_cache_tokens is None else f"--kv-cache-tokens {options.kv_cache_tokens}"
    )
    if options.state_slots and facts.geometry.state_sizes:
        cache += f" and --state-slots {options.state_slots}"
    if facts.is_bundle:
        way_out = (
            "Export its checkpoint with a larger --tensor-parallel-size, which `enginebox inspect` works out, "
            "or with --quantize."
        )
    elif size := smallest_size(facts, options, card):
        way_out = f"Use --tensor-parallel-size {size}, the smallest that fits, or quantised weights."
    else:
        way_out = (
            "No --tensor-parallel-size fits a full context. Lower --max-model-len, or use quantised weights."
        )
    return (
        f"The model does not fit this GPU ({card.name}, {size_text(card.memory_bytes)}): with {weights} "
        f"there is no room for {cache}. {way_out}"
    )


def cpu_misfit(facts: ModelFacts) -> str | None:
    memory = usable_memory()
    if facts.weight_bytes <= memory:
        return None
    return (
        f"The model does not fit: it has {size_text(facts.weight_bytes)} of weights, and this process may use "
        f"{size_text(memory)} of memory, so steps will wait for the disk. Export it with --quantize."
    )


def check_bundle_fits(bundle: Bundle, options: EngineOptions) -> None:
    facts = bundle_facts(bundle)
    if facts.target != "cpu":
        _refuse_oversized(facts, options)
    elif misfit := cpu_misfit(facts):
        logger.warning("%s", misfit)


def check_checkpoint_fits(config: ModelConfig, export: ExportOptions, options: EngineOptions) -> None:
    if export.target != "cpu":
        _refuse_oversized(_gpu_facts(config, export), options)


def warn_of_misfit(settings: Settings, export: ExportOptions) -> None:
    """For `export`, which refuses nothing: its bundle may be for a larger GPU of the same architecture."""
    gpu = None if export.target == "cpu" else gpu_at_hand()
    if gpu is None or gpu.arch != spelled_arch(export.gpu_arch or gpu.arch):
        return
    from ...export.checkpoint.config import read_config

    assert settings.model is not None
    folder = locate_config(settings.model, settings.revision, settings.download_dir)
    config = read_config(folder, export)
    if misfit := gpu_misfit(_gpu_facts(config, export), EngineOptions(), Card.of(gpu)):
        logger.warning("%s", misfit)


def _refuse_oversized(facts: ModelFacts, options: EngineOptions) -> None:
    """Only if the weights alone are too large. A closer call is left to loading, which measures."""
    gpu = gpu_at_hand()
    if gpu and facts.rank_bytes[0] * _FORECAST_MARGIN > gpu.memory_bytes:
        raise EngineboxError(gpu_misfit(facts, options, Card.of(gpu)))


def _gpu_facts(config: ModelConfig, export: ExportOptions) -> ModelFacts:
    return checkpoint_facts(config, export, "float16")  # as large as in bfloat16
