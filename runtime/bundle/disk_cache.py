"""The folder for what can be made again: exported bundles, file hashes and TensorRT's tuning."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any


def cache_root() -> Path:
    if os.environ.get("ENGINEBOX_CACHE"):
        return Path(os.path.expanduser(os.environ["ENGINEBOX_CACHE"])).absolute()
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")) / "enginebox"


def recall(name: str) -> bytes:
    """Empty if nothing is stored."""
    try:
        return (cache_root() / name).read_bytes()
    except OSError:
        return b""


def remember(name: str, content: Any) -> None:
    """Store a buffer, whole or not at all. Failing is no error: a read-only cache only costs time."""
    file = cache_root() / name
    # Not the process id, which containers that share the cache have in common.
    partial = file.with_name(f".{file.name}.{os.urandom(8).hex()}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(file)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
