"""What `runtime.resolve` runs in a child process. Python 3.8 must be able to import it, to be told what to do."""

from __future__ import annotations

from pathlib import Path

from ..runtime.bundle.bundle import Bundle
from .options import require_export_libraries


def rebuild_for_cache(bundle_path: str, destination: str, target: str, gpu_arch: str) -> str:
    require_export_libraries()
    from .rebuild import rebuild_engine

    rebuild_engine(Bundle.read(bundle_path), Path(destination), target, gpu_arch, keep_graph=False)
    return destination
