"""Whether this machine has the memory and the disk for an export, found out before the long work starts.

Only what cannot succeed is refused. The figures are TensorRT-RTX's: docs/tensorrt.md has the measurements.
"""

from __future__ import annotations

import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..runtime.errors import EngineboxError
from ..runtime.util import machine
from .atomic_folder import remove_abandoned
from .options import ExportOptions

if TYPE_CHECKING:
    from .checkpoint.config import ModelConfig
    from .checkpoint.hub import Download

logger = logging.getLogger(__name__)

# In copies of the weights. The builder also maps their file, but the kernel can drop those pages.
_LEAST_BUILD_COPIES = 1.25
_USUAL_BUILD_COPIES = 1.5
_LIBRARY_BYTES = 1 << 30
# Sizes that follow from a config may be a little too high.
_FORECAST_MARGIN = 0.95


def build_memory_bytes(weight_bytes: int) -> int:
    return int(_USUAL_BUILD_COPIES * weight_bytes) + _LIBRARY_BYTES


def bundle_disk_bytes(in_engines: int, experts: int, keeps_graph: bool = True) -> int:
    """The graph has a second copy of the engines' weights. Experts are stored once."""
    return in_engines * (2 if keeps_graph else 1) + experts


def check_room_to_export(
    options: ExportOptions, destination: Path, config: ModelConfig, download: Download | None = None
) -> None:
    from .checkpoint.shards import rank_specs

    specs = rank_specs(config, options)  # so that no download ends at a size that cannot work
    if options.target == "cpu":
        _check_disk(destination, 0, download)
        return

    from .checkpoint.sizes import expert_bytes, weight_bytes
    from .targets.build import resolve_gpu_arch

    if download:
        # So that no download ends at a missing GPU or extra.
        resolve_gpu_arch(options.target, options.gpu_arch)
    ranks = [replace(config, spec=spec) for spec in specs]
    dtype = "float16"  # as large as bfloat16
    experts = [expert_bytes(rank, dtype, options) for rank in ranks]
    others = [weight_bytes(rank, dtype, options) - size for rank, size in zip(ranks, experts, strict=True)]
    check_room_to_build(others, destination, keeps_graph=True, download=download, experts=sum(experts))


def check_room_to_build(
    rank_bytes: list[int],
    destination: Path,
    keeps_graph: bool,
    download: Download | None = None,
    experts: int = 0,
) -> None:
    """`rank_bytes` has the size of the weights in each rank's engine. The engines are built one at a time.

    `experts` is the size of the weights that no engine holds.
    """
    _check_memory(max(rank_bytes))
    _check_disk(destination, bundle_disk_bytes(sum(rank_bytes), experts, keeps_graph), download)


def _check_memory(weight_bytes: int) -> None:
    needed = build_memory_bytes(weight_bytes)
    need = (
        f"Building an engine from {_gib(weight_bytes)} of weights takes about {_gib(needed)} of host memory"
    )
    limit = machine.usable_memory_and_swap()
    if limit < _LEAST_BUILD_COPIES * weight_bytes:
        raise EngineboxError(
            f"{need}, and this process may use {_gib(limit)}, swap included. Raise the container's memory limit, "
            "add swap, use a quantised checkpoint or --quantize, or export on a larger machine and copy the bundle."
        )
    available = machine.available_memory()
    if available < needed:
        logger.warning("%s, and %s is available. The build may be slow, or be killed.", need, _gib(available))


def _check_disk(destination: Path, bundle_bytes: int, download: Download | None) -> None:
    needed = int(bundle_bytes * _FORECAST_MARGIN)
    what = f"The bundle in {destination.parent} takes about {_gib(bundle_bytes)}"
    way_out = "name another disk with -o, or with ENGINEBOX_CACHE when serving"
    try:
        remove_abandoned(destination)
        disk = _nearest_existing(destination)
        if download:
            download_disk = _nearest_existing(download.folder)
            _require_space(
                download_disk,
                download.size,
                f"The download to {download.folder} takes {_gib(download.size)}",
                "name another disk with --download-dir",
            )
            if download_disk.stat().st_dev == disk.stat().st_dev:
                needed += download.size
                what += f", the download {_gib(download.size)}"
                way_out += ", or move the download with --download-dir"
        _require_space(disk, needed, what, way_out)
    except OSError:
        pass  # writing there will say what is wrong with the path


def _require_space(folder: Path, needed: int, what: str, way_out: str) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < needed:  # some network file systems report no size
        raise EngineboxError(
            f"{what}, and that disk has {_gib(usage.free)} free. Free some space, or {way_out}."
        )


def _nearest_existing(path: Path) -> Path:
    path = path.resolve()
    return next(folder for folder in (path, *path.parents) if folder.exists())


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
