"""Makes a new TensorRT bundle from an old one's graph, for another GPU or TensorRT."""

from __future__ import annotations

import shutil
from pathlib import Path

import msgspec

from ..runtime.bundle.bundle import (
    GRAPH,
    KERNELS,
    PLAN,
    VISION_GRAPH,
    VISION_PLAN,
    VISION_WEIGHTS,
    WEIGHTS,
    Bundle,
    seal,
)
from ..runtime.errors import EngineboxError
from .atomic_folder import check_destination, staged
from .room import check_room_to_build
from .targets.build import build_engine, resolve_gpu_arch


def rebuild_engine(
    bundle: Bundle, destination: Path, target: str, gpu_arch: str | None, keep_graph: bool
) -> None:
    """Without its graph a bundle is half the size and can be served, but not rebuilt again."""
    if GRAPH not in bundle.manifest.files:
        raise EngineboxError(
            f"{bundle.path} has no {GRAPH} to build from. Use the bundle that it was made from."
        )
    arch = resolve_gpu_arch(target, gpu_arch)
    check_destination(destination)
    check_room_to_build(bundle.manifest.files[WEIGHTS].size, destination, keep_graph)
    left_out = (PLAN, VISION_PLAN) + (() if keep_graph else (GRAPH, WEIGHTS, VISION_GRAPH, VISION_WEIGHTS))
    with staged(destination) as folder:
        for name in bundle.manifest.files:
            if name not in left_out and not name.startswith(f"{KERNELS}/"):
                shutil.copyfile(bundle.path / name, folder / Path(name).name)
        manifest = msgspec.structs.replace(bundle.manifest, target=target)
        seal(folder, build_engine(bundle.path, folder, manifest, arch))
