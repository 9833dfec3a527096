"""From what the user named to a bundle that runs here, exporting or rebuilding into the cache as needed."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, List, Sequence

import msgspec

from ... import export
from ...export.checkpoint.locate import checkpoint_in, locate_folder
from ...export.options import ExportOptions, require_export_libraries
from ...export.room import check_room_to_export
from ...runtime.backends.tensorrt.compatibility import Platform
from ...runtime.bundle.bundle import MANIFEST, Bundle, is_bundle
from ...runtime.bundle.bundle_cache import cached_bundle, cached_bundles_folder
from ...runtime.bundle.digests import file_digest
from ...runtime.bundle.manifest import FORMAT_VERSION
from ...runtime.errors import EngineboxError
from ...runtime.lora.room import check_ranks
from ...runtime.options import Adapter
from ...runtime.resolve import bundle_from_child, with_matching_engine
from ...server.options import ServerSettings
from ...trt_plugins import probe
from ...trt_plugins.errors import GpuError
from ..settings.fields import SETTINGS, Settings
from .bundle_settings import check_task, named_bundle, refuse_export_settings
from .fit import check_bundle_fits, check_checkpoint_fits
from .targets import export_options, refuse_other_gpu

if TYPE_CHECKING:
    from ...export.checkpoint.config import ModelConfig
    from ...export.checkpoint.hub import Download


def runnable_bundle(settings: Settings, adapters: Sequence[Adapter] = ()) -> Bundle:
    refuse_other_gpu(settings)
    folder = named_bundle(settings)
    if folder is None:
        options = _export_options(settings)
        folder = _located(settings, options)
        if not is_bundle(folder):
            if options.lora:
                check_ranks(adapters, options.lora.max_rank)
            bundle = _exported(settings, options, folder)
            check_task(settings, bundle.manifest.task)
            check_bundle_fits(bundle, settings.engine_options())
            return with_matching_engine(bundle, settings.target)
    bundle = Bundle.read(folder)
    refuse_export_settings(settings, bundle, adapters)
    check_bundle_fits(bundle, settings.engine_options())
    # Opened only now, because that may hash every file.
    return with_matching_engine(Bundle.open(folder), settings.target)


def bundle_to_serve(settings: Settings, adapters: Sequence[Adapter]) -> Bundle:
    """The same, with all work on a checkpoint done in a child process."""
    if named_bundle(settings):
        return runnable_bundle(settings, adapters)
    # The server's own settings stay here. They hold its keys, and a command line is no secret.
    servers = {field.name for field in dataclasses.fields(ServerSettings)}
    return bundle_from_child({name: getattr(settings, name) for name in SETTINGS.keys() - servers}, adapters)


def runnable_bundle_path(settings: str, adapters: str) -> str:
    """The child's side of `runtime.resolve.bundle_from_child`, which calls this by name."""
    known_adapters = msgspec.json.decode(adapters, type=List[Adapter])
    return str(runnable_bundle(Settings(**json.loads(settings)), known_adapters).path)


def _check_gpus(options: ExportOptions) -> None:
    Platform.find(options.target, f"Serving with --target {options.target}")
    try:
        probe.require_gpus(options.tensor_parallel_size)
    except GpuError as error:
        raise EngineboxError(str(error)) from None


def _export_options(settings: Settings) -> ExportOptions:
    try:
        require_export_libraries()
    except EngineboxError as error:
        raise EngineboxError(f"{settings.model} is not a bundle: it has no {MANIFEST}. {error}") from None
    options = export_options(settings)
    if options.target == "cpu":
        from ...runtime.backends.cpu.pool import pool_dtype

        pool_dtype("float32", settings.kv_cache_dtype)  # refuses the GPU's types before any download
    else:
        _check_gpus(options)  # before minutes of building
    return options


def _located(settings: Settings, options: ExportOptions) -> Path:
    assert settings.model is not None

    def check_room(config: ModelConfig, download: Download) -> None:
        check_checkpoint_fits(config, options, settings.engine_options())
        check_room_to_export(options, cached_bundles_folder() / "new", config, download)

    return locate_folder(settings.model, settings.revision, settings.download_dir, check_room, options)


def _exported(settings: Settings, options: ExportOptions, folder: Path) -> Bundle:
    assert settings.model is not None
    checkpoint = checkpoint_in(folder, settings.model, settings.download_dir, settings.tokenizer)

    def make(destination: Path) -> None:
        from ...export.checkpoint.config import read_config
        from ...export.checkpoint.sizes import geometry_of
        from ...export.pipeline import export_checkpoint

        config = read_config(checkpoint.folder, options)
        check_task(settings, config.task)
        # Refuses too long a --max-model-len before the export.
        settings.engine_options().context_length(geometry_of(config.spec))
        check_checkpoint_fits(config, options, settings.engine_options())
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
