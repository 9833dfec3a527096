"""What the cache's folder of bundles holds, and removing from it what no process uses."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator

from ..errors import EngineboxError
from .bundle import MANIFEST, Bundle
from .bundle_cache import KEY_DIGITS, cached_bundles_folder
from .manifest import Manifest

# Only names that we make: ENGINEBOX_CACHE may be a folder in which the user has a bundles/ too.
_ENTRY_NAME = re.compile(rf".*-[0-9a-f]{{{KEY_DIGITS}}}(\.partial-\w+)?")


@dataclass(frozen=True)
class CacheEntry:
    """A bundle, or what an export has written of one so far."""

    folder: Path
    manifest: Manifest | None
    size: int
    last_started: float

    @property
    def model(self) -> str | None:
        return self.manifest.source.name if self.manifest else None

    def is_in_use(self) -> bool:
        try:
            with self._locked():
                return False
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def remove(self) -> bool:
        """False if it is in use, and so stays."""
        try:
            with self._locked():
                # The manifest goes last, so that a server that starts now waits at its lock.
                for path in sorted(self.folder.iterdir(), key=lambda path: path.name == MANIFEST):
                    if path.is_dir():
                        shutil.rmtree(path)
                    else:
                        path.unlink()
                self.folder.rmdir()
        except BlockingIOError:
            return False
        except FileNotFoundError:
            pass  # another process has removed it
        return True

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """An export locks the folder that it writes, and `Bundle.open` locks the manifest."""
        with contextlib.ExitStack() as held:
            if self.folder.name.startswith("."):
                descriptor = os.open(self.folder, os.O_RDONLY)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            elif os.path.exists(self.folder / MANIFEST):
                # NFS gives an exclusive lock only to a writer.
                manifest = held.enter_context((self.folder / MANIFEST).open("r+b"))
                fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield


def cache_entries() -> list[CacheEntry]:
    """The one that was started last comes first."""
    entries = []
    try:
        for folder in cached_bundles_folder().glob("*"):
            if _ENTRY_NAME.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink():
                with contextlib.suppress(FileNotFoundError):  # another process has just renamed it
                    entries.append(_entry(folder))
    except OSError as error:
        raise EngineboxError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return sorted(entries, key=lambda entry: -entry.last_started)


def _entry(folder: Path) -> CacheEntry:
    try:
        manifest = Bundle.read(folder).manifest
    except EngineboxError:
        manifest = None
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return CacheEntry(folder, manifest, size, folder.stat().st_mtime)
