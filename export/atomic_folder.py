"""Makes a folder appear by one rename, whole, or not at all."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..runtime.errors import EngineboxError
from .checkpoint.files import NO_SPACE


def check_destination(destination: Path) -> None:
    if destination.is_dir() and not any(destination.iterdir()):
        if destination.is_mount() or destination.samefile("."):
            raise EngineboxError(
                f"{destination} cannot be replaced by a rename. Name a new folder inside it."
            )
    elif os.path.lexists(destination):
        raise EngineboxError(f"{destination} already exists. Remove it, or name another folder.")


@contextlib.contextmanager
def staged(destination: Path) -> Iterator[Path]:
    destination = destination.resolve()
    folder = destination.with_name(_partial_prefix(destination) + secrets.token_hex(4))
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(destination)
        folder.mkdir()
        with _opened(folder) as descriptor:
            with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield folder
            for path in [*folder.rglob("*"), folder]:
                with _opened(path) as written:
                    os.fsync(written)
            folder.rename(destination)
    except OSError as error:
        full = error.errno in NO_SPACE
        way_out = (
            "Free some space on that disk, or use another." if full else "Check the path and its permissions."
        )
        about = f" ({error.filename})" if error.filename else ""
        raise EngineboxError(
            f"Cannot write {destination}: {error.strerror or error}{about}. {way_out}"
        ) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(destination: Path) -> None:
    """A killed export leaves its folder, but not its lock on it."""
    destination = destination.resolve()
    for folder in destination.parent.glob(glob.escape(_partial_prefix(destination)) + "*"):
        with contextlib.suppress(OSError), _opened(folder) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)


def _partial_prefix(destination: Path) -> str:
    return f".{destination.name}.partial-"


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
