"""Turns checkpoints into bundles. `export` is public and documented in docs/python-api.md."""

from __future__ import annotations

import functools
import importlib.util
import os
from pathlib import Path
from typing import Any

from ..runtime.errors import EngineboxError
from .options import ExportOptions, require_export_libraries

__all__ = ["export"]


def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    target: str = "cpu",
    dtype: str = "auto",
    quantize: str | None = None,
    gpu_arch: str | None = None,
    revision: str | None = None,
    tokenizer: str | None = None,
    download_dir: str | None = None,
    verify: bool = False,
    language_model_only: bool = False,
    tensor_parallel_size: int = 1,
    hf_overrides: dict[str, Any] | None = None,
    enable_lora: bool = False,
    max_loras: int | None = None,
    max_lora_rank: int | None = None,
    runner: str = "auto",
) -> Path:
    """Export a hub name or a checkpoint folder to the new folder `output`, and return its path."""
    require_export_libraries()
    from .atomic_folder import check_destination
    from .checkpoint.locate import locate
    from .pipeline import export_checkpoint
    from .room import check_room_to_export

    options = ExportOptions(
        target,
        gpu_arch=gpu_arch,
        dtype=dtype,
        quantize=quantize,
        language_model_only=language_model_only,
        tensor_parallel_size=tensor_parallel_size,
        hf_overrides=hf_overrides,
        enable_lora=enable_lora,
        max_loras=max_loras,
        max_lora_rank=max_lora_rank,
        runner=runner,
    )
    destination = Path(os.path.expanduser(output)).absolute()
    check_destination(destination)
    if verify and importlib.util.find_spec("torch") is None:
        raise EngineboxError("--verify runs transformers, which needs torch. Install the `torch` extra.")
    check_room = functools.partial(check_room_to_export, options, destination)
    checkpoint = locate(os.fspath(model), revision, download_dir, tokenizer, check_room, options)
    export_checkpoint(checkpoint, destination, options, verify)
    return destination
