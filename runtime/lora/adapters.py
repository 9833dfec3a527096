"""From --lora-modules to adapters on this machine, checked as far as they can be without the model."""

from __future__ import annotations

import contextlib
import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Iterator

from ..bundle.digests import file_digest
from ..errors import EngineboxError
from ..options import Adapter, EngineOptions, lora_module
from .peft_config import ADAPTER_CONFIG, read_config, weights_file


def with_adapters(options: EngineOptions, download_dir: str | None = None) -> EngineOptions:
    """Fills in `adapters`. It needs no bundle, so a bad adapter can be refused before a long export."""
    adapters = []
    for name, path in map(lora_module, options.lora_modules or ()):
        with about_adapter(name):
            folder = _located(path, download_dir)
            adapters.append(Adapter(name, str(folder), read_config(folder).highest_rank, _digest(folder)))
    return replace(options, adapters=tuple(adapters))


@contextlib.contextmanager
def about_adapter(name: str) -> Iterator[None]:
    try:
        yield
    except EngineboxError as error:
        raise EngineboxError(f"The adapter {name} cannot be used. {error}") from None


def _located(path: str, download_dir: str | None) -> Path:
    folder = Path(os.path.expanduser(path))
    if os.path.isdir(folder):
        return folder.absolute()

    from ..util.child_call import call_in_child

    function = "enginebox.export.checkpoint.locate:locate_adapter"
    return Path(call_in_child("The download", function, path, download_dir or ""))


def _digest(folder: Path) -> str:
    try:
        digests = file_digest(folder / ADAPTER_CONFIG) + file_digest(weights_file(folder))
    except OSError as error:
        raise EngineboxError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return hashlib.sha256(digests.encode()).hexdigest()
