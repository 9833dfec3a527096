"""From what the user named to a bundle that runs here, exporting or rebuilding into the cache as needed."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path

from ... import export
from ...export.checkpoint.locate import locate
from ...export.options import require_export_libraries
from ...export.room import check_room_to_export
from ...runtime.backends.tensorrt.compatibility import Platform
from ...runtime.bundle.bundle import MANIFEST, Bundle
from ...runtime.bundle.bundle_cache import cached_bundle
from ...runtime.bundle.digests import file_digest
from ...runtime.bundle.disk_cache import cache_root
from ...runtime.bundle.manifest import FORMAT_VERSION
from ...runtime.errors import EngineboxError
from ...runtime.resolve import with_matching_engine
from ..settings.fields import Settings
from .bundle_settings import named_bundle, refuse_export_settings
from .targets import export_options, refuse_other_gpu


def runnable_bundle(settings: Settings) -> Bundle:
    refuse_other_gpu(settings)
    folder = named_bundle(settings)
    bundle = Bundle.open(folder) if folder else _exported(settings)
    if folder:
        refuse_export_settings(settings, bundle)
    return with_matching_engine(bundle, settings.target)


def default_bundle_path(model: str, tensor_parallel_size: str) -> str:
    """What `enginebox serve MODEL` would load. `runtime.resolve` calls this by name, in a child process."""
    return str(runnable_bundle(Settings(model=model, tensor_parallel_size=int(tensor_parallel_size))).path)


def _exported(settings: Settings) -> Bundle:
    assert settings.model is not None
    try:
        require_export_libraries()
    except EngineboxError as error:
        raise EngineboxError(f"{settings.model} is not a bundle: it has no {MANIFEST}. {error}") from None
    options = export_options(settings)
    if options.target == "cpu":
        from ...runtime.backends.cpu.pool import pool_dtype

        pool_dtype("float32", settings.kv_cache_dtype)  # refuses the GPU's types before any download
    else:
        Platform.find(options.target, f"Serving with --target {options.target}")  # before minutes of building
    check_room = functools.partial(check_room_to_export, options, cache_root() / "bundles/new")
    checkpoint = locate(
        settings.model, settings.revision, settings.download_dir, settings.tokenizer, check_room
    )

    def make(destination: Path) -> None:
        from ...export.checkpoint.config import read_config
        from ...export.checkpoint.sizes import geometry_of
        from ...export.pipeline import export_checkpoint

        # Refuses too long a --max-model-len before the export.
        settings.engine_options().context_length(geometry_of(read_config(checkpoint.folder).spec))
        export_checkpoint(checkpoint, destination, options)

    # The exporter's own source is part of the key, so that a mended exporter never serves an old result.
    exporter = sorted(
        path for path in Path(export.__file__).parent.rglob("*") if path.suffix in (".py", ".jinja")
    )
    try:
        contents = [(path.name, file_digest(path)) for path in checkpoint.files() + exporter]
    except OSError as error:
        raise EngineboxError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return cached_bundle(checkpoint.name, (FORMAT_VERSION, dataclasses.astuple(options), contents), make)
