"""Bundles in the cache folder. Each is made once, however many processes ask for it at the same time."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import shutil
from pathlib import Path
from typing import IO, Callable

from ..errors import EngineboxError
from .bundle import Bundle
from .disk_cache import cache_root

logger = logging.getLogger(__name__)


KEY_DIGITS = 20


def cached_bundles_folder() -> Path:
    return cache_root() / "bundles"


def cached_bundle(name: str, key: object, make: Callable[[Path], None]) -> Bundle:
    """The bundle that `repr(key)` identifies. If it is missing, `make` writes it to the folder that it is given."""
    readable = re.sub(r"[^\w.-]+", "-", name.rsplit("/", 1)[-1])[:60].lstrip(".")
    folder = (
        cached_bundles_folder() / f"{readable}-{hashlib.sha256(repr(key).encode()).hexdigest()[:KEY_DIGITS]}"
    )
    with contextlib.suppress(EngineboxError):
        bundle = Bundle.open(folder)
        logger.info("Using the cached bundle %s", folder)
        with contextlib.suppress(OSError):  # the cache may be read-only
            os.utime(folder)  # for `enginebox cache`, which shows when it was last started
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
