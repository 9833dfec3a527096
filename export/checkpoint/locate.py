"""From a folder or a hub name to a checkpoint. It imports nothing heavy: cached starts use it too."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...runtime.bundle.bundle import MANIFEST, is_bundle
from ...runtime.errors import EngineboxError
from ...runtime.lora.peft_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ..options import ExportOptions
from .files import (
    CONFIG_FILES,
    DENSE_FILES,
    TOKENIZER_FILES,
    Checkpoint,
    config_file,
    matching,
    no_weights,
    weights_in,
)

if TYPE_CHECKING:
    from .hub import DownloadCheck


def locate(
    model: str,
    revision: str | None = None,
    download_dir: str | None = None,
    tokenizer: str | None = None,
    before_download: DownloadCheck | None = None,
    options: ExportOptions | None = None,
) -> Checkpoint:
    folder = locate_folder(model, revision, download_dir, before_download, options)
    if is_bundle(folder):
        raise EngineboxError(f"{model} is a bundle already, in {folder}. Serve it, or name a checkpoint.")
    return checkpoint_in(folder, model, download_dir, tokenizer)


def locate_folder(
    model: str,
    revision: str | None,
    download_dir: str | None,
    before_download: DownloadCheck | None,
    options: ExportOptions | None,
) -> Path:
    """The folder of a checkpoint or a bundle.

    `before_download` may refuse a checkpoint on the hub whose config has arrived, and whose weights have not.
    """
    folder = _local_folder(model)
    if folder and revision:
        raise EngineboxError(f"--revision is for hub names, and {model} is a folder. Drop --revision.")
    patterns = (*CONFIG_FILES, *DENSE_FILES, *TOKENIZER_FILES, MANIFEST)
    return folder or _download(
        model, revision, download_dir, patterns, with_weights=True, check=before_download, options=options
    )


def checkpoint_in(folder: Path, model: str, download_dir: str | None, tokenizer: str | None) -> Checkpoint:
    # The hub's cache names a snapshot by its commit.
    name, revision = (folder.name, None) if _local_folder(model) else (model, folder.name)
    config_file(folder)  # with no config either, it is no checkpoint at all
    weights = weights_in(folder)
    if weights is None:
        raise no_weights(model, [file.name for file in matching(folder, ["*"])])
    if weights.missing:
        raise EngineboxError(
            f"{folder / weights.missing[0]} is missing, though {weights.entry} needs it. "
            "Download the checkpoint again."
        )

    tokenizer_folder = folder
    if tokenizer:
        tokenizer_folder = _local_folder(tokenizer) or _download(
            tokenizer, None, download_dir, TOKENIZER_FILES
        )
    weight_files = tuple(folder / shard for shard in weights.shards)
    return Checkpoint(name, revision, folder, weight_files, tokenizer_folder)


def locate_config(model: str, revision: str | None, download_dir: str | None) -> Path:
    """A folder with the checkpoint's config or the bundle's manifest, and perhaps no more."""
    return _local_folder(model) or _download(model, revision, download_dir, (*CONFIG_FILES, MANIFEST))


def locate_adapter(adapter: str, download_dir: str) -> str:
    """Downloads the first kind of weights that it has. `runtime.lora` calls this by name, in a child process."""
    folder = _local_folder(adapter)
    for weights in ADAPTER_WEIGHTS:
        if not (folder and matching(folder, ADAPTER_WEIGHTS)):
            folder = _download(adapter, None, download_dir or None, (ADAPTER_CONFIG, weights))
    return str(folder)


def _download(*arguments: Any, **options: Any) -> Path:
    from .hub import download_files

    return download_files(*arguments, **options)


def _local_folder(model: str) -> Path | None:
    path = Path(os.path.expanduser(model))
    if model and os.path.isdir(path):
        return path.resolve()
    if os.path.isfile(path) and path.suffix == ".gguf":
        raise EngineboxError(
            f"{model} is a GGUF file, which is not read. Name the checkpoint that it was made from."
        )
    if os.path.isfile(path):
        raise EngineboxError(f"{model} is a file. Name the folder that holds it.")
    if model.startswith((".", "/", "~")) or model.count("/") > 1 or not model:
        raise EngineboxError(f"There is no folder '{model}'. Name a folder, or a hub model as owner/name.")
    return None
