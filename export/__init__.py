"""Turns checkpoints into bundles. `export` is public and documented in docs/python-api.md."""

from __future__ import annotations

import os
from pathlib import Path

from .checkpoint import locate
from .options import ExportOptions, require_export_libraries

__all__ = ["export"]


def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    target: str = "cpu",
    dtype: str = "auto",
    gpu_arch: str | None = None,
    revision: str | None = None,
    tokenizer: str | None = None,
    download_dir: str | None = None,
) -> Path:
    """Export a hub name or a checkpoint folder to the new folder `output`, and return its path."""
    require_export_libraries()
    from .pipeline import export_checkpoint
    from .staging import check_destination

    options = ExportOptions(target, dtype, gpu_arch)
    destination = Path(output).expanduser().absolute()
    check_destination(destination)
    export_checkpoint(locate(os.fspath(model), revision, download_dir, tokenizer), destination, options)
    return destination
