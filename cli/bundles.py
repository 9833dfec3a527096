"""From what the user named to a bundle that runs here, exporting or rebuilding into the cache as needed."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import hashlib
import logging
import os
import re
import shutil
from pathlib import Path
from typing import IO, Callable

from .. import export
from ..export.checkpoint import locate
from ..export.options import require_export_libraries
from ..runtime.backends.tensorrt.compatibility import Platform, engine_info, rebuild_hint
from ..runtime.bundle import Bundle, is_bundle
from ..runtime.cache import cache_root
from ..runtime.digests import file_digest
from ..runtime.errors import EngineboxError
from ..runtime.manifest import FORMAT_VERSION
from ..runtime.options import flag
from ..trt_plugins.interface import KERNEL_INTERFACE_VERSION
from .settings import Settings
from .targets import export_options, refuse_other_gpu

logger = logging.getLogger(__name__)


def named_bundle(settings: Settings) -> Path | None:
    folder = Path(os.path.expanduser(settings.model or ""))
    return folder if settings.model and is_bundle(folder) else None


def refuse_export_settings(settings: Settings, bundle: Bundle) -> None:
    """A bundle has these baked in, so other values could only be ignored."""
    manifest = bundle.manifest
    accepted = {
        "dtype": ("auto", manifest.dtype),
        "revision": (None, manifest.source.revision),
        "quantize": (None, manifest.quantization),
        "tokenizer": (None,),
        "verify": (False,),
        "language_model_only": (False,) if manifest.vision else (False, True),
        "target": (None, "cpu") if manifest.target == "cpu" else (None, "tensorrt", "tensorrt-rtx"),
    }
    if manifest.target == "cpu":
        accepted["gpu_arch"] = (None,)
    for name, values in accepted.items():
        if getattr(settings, name) not in values:
            raise EngineboxError(
                f"{flag(name)} {getattr(settings, name)} cannot be applied to {bundle.path}, a {manifest.dtype} "
                f"bundle for {manifest.target}. Drop it, or use it with the checkpoint {manifest.source.name}."
            )


def runnable_bundle(settings: Settings) -> Bundle:
    if settings.tensor_parallel_size != 1:
        raise _one_gpu_only(settings)
    refuse_other_gpu(settings)
    folder = named_bundle(settings)
    bundle = Bundle.open(folder) if folder else _exported(settings)
    if folder:
        refuse_export_settings(settings, bundle)
    return bundle if bundle.manifest.target == "cpu" else _with_matching_engine(bundle, settings)


def _one_gpu_only(settings: Settings) -> EngineboxError:
    from .forecast import describe_model, size_text

    weights = size_text(describe_model(settings).weight_bytes)
    return EngineboxError(
        f"--tensor-parallel-size {settings.tensor_parallel_size} is not supported: a model runs on one GPU, which "
        f"must hold its {weights} of weights and the KV cache. --quantize makes the weights smaller."
    )


def _exported(settings: Settings) -> Bundle:
    assert settings.model is not None
    require_export_libraries()
    options = export_options(settings)
    if options.target == "cpu":
        from ..runtime.backends.cpu.pool import pool_dtype

        pool_dtype("float32", settings.kv_cache_dtype)  # refuses the GPU's types before any download
    else:
        Platform.find(options.target, f"Serving with --target {options.target}")  # before minutes of building
    checkpoint = locate(settings.model, settings.revision, settings.download_dir, settings.tokenizer)

    def make(destination: Path) -> None:
        from ..export.config import read_config
        from ..export.pipeline import export_checkpoint
        from ..export.sizes import geometry_of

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
    return _cached(checkpoint.name, (FORMAT_VERSION, dataclasses.astuple(options), contents), make)


def _with_matching_engine(bundle: Bundle, settings: Settings) -> Bundle:
    target = settings.target or bundle.manifest.target
    platform = Platform.for_bundle(bundle, target)
    mismatch = platform.mismatch(engine_info(bundle))
    if mismatch is None:
        return bundle

    def make(destination: Path) -> None:
        from ..export.rebuild import rebuild_engine

        logger.warning("%s Rebuilding it from the bundle's graph.", mismatch)
        try:
            rebuild_engine(bundle, destination, target, platform.gpu.arch, keep_graph=False)
        except EngineboxError as error:
            raise EngineboxError(
                f"{mismatch} It cannot be rebuilt now: {error} {rebuild_hint(bundle)}"
            ) from None

    key = (bundle.manifest, target, platform.trt.__version__, platform.gpu.arch, KERNEL_INTERFACE_VERSION)
    return _cached(bundle.manifest.source.name, key, make)


def _cached(name: str, key: object, make: Callable[[Path], None]) -> Bundle:
    readable = re.sub(r"[^\w.-]+", "-", name.rsplit("/", 1)[-1])[:60].lstrip(".")
    folder = cache_root() / "bundles" / f"{readable}-{hashlib.sha256(repr(key).encode()).hexdigest()[:20]}"
    with contextlib.suppress(EngineboxError):
        bundle = Bundle.open(folder)
        logger.info("Using the cached bundle %s", folder)
        return bundle

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = folder.with_name(f".{folder.name}.lock").open("w")
    except OSError as error:
        raise EngineboxError(
            f"Cannot write to the cache {cache_root()}: {error.strerror}. Point ENGINEBOX_CACHE at another folder."
        ) from None
    with lock:
        _wait_for(lock)
        if folder.exists():
            try:
                return Bundle.open(folder)
            except EngineboxError:
                logger.warning("The cached bundle %s is damaged, so it is made again.", folder)
                shutil.rmtree(folder, ignore_errors=True)
        make(folder)
    logger.info("Cached the bundle in %s", folder)
    return Bundle.open(folder)


def _wait_for(lock: IO[str]) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        logger.info("Waiting for another process that is making the same bundle")
        fcntl.flock(lock, fcntl.LOCK_EX)
    except OSError:
        pass  # a file system with no locks: the work may be done twice, but the rename keeps the bundle whole
