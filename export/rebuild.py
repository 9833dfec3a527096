"""Makes a new TensorRT bundle from an old one's graph, for another GPU or TensorRT."""

from __future__ import annotations

import shutil
from pathlib import Path

import msgspec

from ..runtime.bundle.bundle import (
    EXPERTS,
    GRAPH,
    KERNELS,
    PLAN,
    VISION_GRAPH,
    VISION_PLAN,
    VISION_WEIGHTS,
    WEIGHTS,
    Bundle,
    rank_paths,
    seal,
)
from ..runtime.errors import EngineboxError
from .atomic_folder import check_destination, staged
from .room import check_room_to_build
from .targets.build import build_engine, resolve_gpu_arch


def rebuild_engine(
    bundle: Bundle, destination: Path, target: str, gpu_arch: str | None, keep_graph: bool
) -> None:
    """Without its graph a bundle is smaller and can be served, but not rebuilt again."""
    if not bundle.has(GRAPH):
        raise EngineboxError(
            f"{bundle.path} has no {GRAPH} to build from. Use the bundle that it was made from."
        )
    arch = resolve_gpu_arch(target, gpu_arch)
    check_destination(destination)
    ranks = bundle.manifest.tensor_parallel_size
    check_room_to_build(
        bundle.rank_sizes(WEIGHTS), destination, keep_graph, experts=sum(bundle.rank_sizes(EXPERTS))
    )
    kinds = (PLAN, VISION_PLAN) + (() if keep_graph else (GRAPH, WEIGHTS, VISION_GRAPH, VISION_WEIGHTS))
    left_out = {file.name for kind in kinds for file in rank_paths(bundle.path, kind, ranks)}
    with staged(destination) as folder:
        for name in bundle.manifest.files:
            if name not in left_out and not name.startswith(f"{KERNELS}/"):
                shutil.copyfile(bundle.path / name, folder / Path(name).name)
        manifest = msgspec.structs.replace(bundle.manifest, target=target)
        seal(folder, build_engine(bundle.path, folder, manifest, arch))
