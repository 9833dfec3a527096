"""What a checkpoint or bundle will need, worked out without loading or downloading its weights."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Callable, Iterable

from ...export.checkpoint.locate import locate_config
from ...export.options import ExportOptions, require_export_libraries
from ...runtime.bundle.bundle import EXPERTS, PLAN, VISION_PLAN, VISION_WEIGHTS, WEIGHTS, Bundle, is_bundle
from ...runtime.bundle.manifest import EngineInfo, Geometry, LoraRoom, Pooling, Task
from ...runtime.options import EngineOptions
from ...trt_plugins.profiles import MAX_TOKENS
from ..settings.fields import Settings
from .bundle_settings import named_bundle, refuse_export_settings
from .targets import export_options

if TYPE_CHECKING:
    from ...export.checkpoint.config import ModelConfig

_UNKNOWN_ACTIVATION_BYTES = 1 << 30
_CHECKPOINT = "checkpoint"


@dataclass(frozen=True)
class ModelFacts:
    kind: str
    model_type: str
    target: str
    dtype: str
    geometry: Geometry
    """Of one rank."""
    rank_bytes: tuple[int, ...]
    """The size of each rank's weights."""
    rank_expert_bytes: tuple[int, ...]
    """For TensorRT, how much of that is experts, which lie outside the engine."""
    engine: EngineInfo | None = None
    at_every_size: Callable[[], Iterable[ModelFacts]] = tuple
    """A checkpoint's facts for each number of ranks that it can be divided among, the fewest first."""
    task: Task = "generate"
    pooling: Pooling | None = None
    lora: LoraRoom | None = None

    @property
    def is_bundle(self) -> bool:
        return self.kind != _CHECKPOINT

    @property
    def ranks(self) -> int:
        return len(self.rank_bytes)

    @property
    def weight_bytes(self) -> int:
        return sum(self.rank_bytes)


def describe_model(settings: Settings) -> ModelFacts:
    assert settings.model is not None
    folder = named_bundle(settings)
    if folder is None:
        require_export_libraries()
        folder = locate_config(settings.model, settings.revision, settings.download_dir)
    if is_bundle(folder):
        bundle = Bundle.read(folder)
        refuse_export_settings(settings, bundle)
        return bundle_facts(bundle)

    from ...export.checkpoint.config import read_config
    from ...export.checkpoint.sizes import bundle_dtype, vision_bytes
    from ...export.checkpoint.vision_config import declared_vision

    options = export_options(settings)
    config = read_config(folder, options)
    dtype = bundle_dtype(config.declared_dtype, config.spec, options)
    vision = None if options.language_model_only else declared_vision(folder, config)
    tower_bytes = vision_bytes(vision, config.spec, dtype, options) if vision else 0
    return checkpoint_facts(config, options, dtype, tower_bytes)


def bundle_facts(bundle: Bundle) -> ModelFacts:
    manifest = bundle.manifest
    decoder, tower = (WEIGHTS, VISION_WEIGHTS) if bundle.has(WEIGHTS) else (PLAN, VISION_PLAN)
    experts = bundle.rank_sizes(EXPERTS)
    sizes = [sum(parts) for parts in zip(bundle.rank_sizes(decoder), experts)]
    sizes[0] += bundle.rank_sizes(tower)[0]
    return ModelFacts(
        f"bundle of {manifest.source.name}",
        manifest.source.model_type,
        manifest.target,
        manifest.dtype,
        manifest.geometry,
        tuple(sizes),
        tuple(experts),
        manifest.engine,
        task=manifest.task,
        pooling=manifest.pooling,
        lora=manifest.lora,
    )


def checkpoint_facts(
    config: ModelConfig, options: ExportOptions, dtype: str, tower_bytes: int = 0
) -> ModelFacts:
    from ...export.checkpoint.shards import rank_specs
    from ...export.checkpoint.sizes import expert_bytes, geometry_of, lora_room, weight_bytes
    from ...export.model.sharding import possible_sizes

    @functools.lru_cache(maxsize=None)
    def at_size(size: int) -> ModelFacts:
        return checkpoint_facts(config, replace(options, tensor_parallel_size=size), dtype, tower_bytes)

    specs = rank_specs(config, options)
    ranks = [replace(config, spec=spec) for spec in specs]
    sizes = [weight_bytes(rank, dtype, options) for rank in ranks]
    sizes[0] += tower_bytes
    return ModelFacts(
        _CHECKPOINT,
        config.model_type,
        options.target,
        dtype,
        geometry_of(specs[0]),
        tuple(sizes),
        tuple(expert_bytes(rank, dtype, options) for rank in ranks),
        at_every_size=lambda: map(at_size, possible_sizes(config.spec)),
        task=config.task,
        pooling=config.pooling.entry if config.pooling else None,
        lora=lora_room(specs[0], config.names, options),
    )


def activation_bytes(facts: ModelFacts) -> int:
    """The working memory that a TensorRT engine reserves for its largest step. The MLP needs the most."""
    geometry = facts.geometry
    if not geometry.hidden_size or not geometry.mlp_size:
        return _UNKNOWN_ACTIVATION_BYTES
    tokens = facts.engine.max_tokens if facts.engine else MAX_TOKENS
    # The gate, up and their product, beside the MLP's input and the residual, all in 16 bits.
    return 2 * tokens * (3 * geometry.mlp_size + 2 * geometry.hidden_size)


def adapter_bytes(facts: ModelFacts, options: EngineOptions) -> int:
    """On each rank. A GPU has its slots whether or not they are used. The CPU holds every adapter, in float32."""
    if facts.lora is None:
        return 0
    if facts.target == "cpu":
        return 4 * facts.lora.adapter_size * len(options.adapter_names)
    return 2 * facts.lora.adapter_size * facts.lora.max_loras


def size_text(size: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size / 1024:.1f} KiB"


def print_table(rows: dict[str, str]) -> None:
    width = max(map(len, rows))
    for name, value in rows.items():
        print(f"{name:<{width}}  {value}")
