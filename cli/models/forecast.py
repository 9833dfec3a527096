"""What a checkpoint or bundle will need, worked out without loading or downloading its weights."""

from __future__ import annotations

from dataclasses import dataclass

from ...export.checkpoint.locate import locate_config
from ...export.options import require_export_libraries
from ...runtime.bundle.bundle import PLAN, VISION_PLAN, VISION_WEIGHTS, WEIGHTS, Bundle
from ...runtime.bundle.manifest import EngineInfo, Geometry
from ...trt_plugins.profiles import MAX_TOKENS
from ..settings.fields import Settings
from .bundle_settings import named_bundle, refuse_export_settings
from .targets import export_options

_UNKNOWN_ACTIVATION_BYTES = 1 << 30


@dataclass(frozen=True)
class ModelFacts:
    kind: str
    model_type: str
    target: str
    dtype: str
    geometry: Geometry
    weight_bytes: int
    engine: EngineInfo | None = None


def describe_model(settings: Settings) -> ModelFacts:
    assert settings.model is not None
    folder = named_bundle(settings)
    if folder:
        bundle = Bundle.read(folder)
        refuse_export_settings(settings, bundle)
        manifest = bundle.manifest
        stored = (WEIGHTS, VISION_WEIGHTS) if WEIGHTS in manifest.files else (PLAN, VISION_PLAN)
        kind = f"bundle of {manifest.source.name}"
        return ModelFacts(
            kind,
            manifest.source.model_type,
            manifest.target,
            manifest.dtype,
            manifest.geometry,
            sum(record.size for name, record in manifest.files.items() if name in stored),
            manifest.engine,
        )

    require_export_libraries()
    from ...export.checkpoint.config import read_config
    from ...export.checkpoint.sizes import bundle_dtype, geometry_of, vision_bytes, weight_bytes
    from ...export.checkpoint.vision_config import declared_vision

    options = export_options(settings)
    folder = locate_config(settings.model, settings.revision, settings.download_dir)
    config = read_config(folder)
    dtype = bundle_dtype(config.declared_dtype, config.spec, options)
    size = weight_bytes(config, dtype, options)
    vision = None if options.language_model_only else declared_vision(folder, config)
    if vision:
        size += vision_bytes(vision, config.spec, dtype)
    return ModelFacts("checkpoint", config.model_type, options.target, dtype, geometry_of(config.spec), size)


def activation_bytes(facts: ModelFacts) -> int:
    """The working memory that a TensorRT engine reserves for its largest step. The MLP needs the most."""
    geometry = facts.geometry
    if not geometry.hidden_size or not geometry.mlp_size:
        return _UNKNOWN_ACTIVATION_BYTES
    tokens = facts.engine.max_tokens if facts.engine else MAX_TOKENS
    # The gate, up and their product, beside the MLP's input and the residual, all in 16 bits.
    return 2 * tokens * (3 * geometry.mlp_size + 2 * geometry.hidden_size)


def size_text(size: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size / 1024:.1f} KiB"


def print_table(rows: dict[str, str]) -> None:
    width = max(map(len, rows))
    for name, value in rows.items():
        print(f"{name:<{width}}  {value}")
