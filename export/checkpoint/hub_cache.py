"""One model's part of the hub's cache, which transformers and vLLM share with us."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from ...runtime.bundle.bundle import Bundle, is_bundle
from ...runtime.errors import EngineboxError
from .files import has_whole_weights

_COMMIT = re.compile("[0-9a-f]{40}")


class CachedModel:
    """snapshots/COMMIT holds links into blobs/, and refs/REVISION holds the commit of a branch or tag."""

    def __init__(self, name: str, revision: str | None, cache: str | None) -> None:
        from huggingface_hub import constants

        self.cache = Path(os.path.expanduser(cache or constants.HF_HUB_CACHE)).absolute()
        self._folder = self.cache / f"models--{name.replace('/', '--')}"
        self._revision = revision or "main"
        self._ref = self._folder / "refs" / self._revision

    def snapshot(self, commit: str) -> Path:
        if not _COMMIT.fullmatch(commit):
            raise ValueError(f"{commit!r} is not a commit")
        return self._folder / "snapshots" / commit

    def current_snapshot(self) -> Path | None:
        """What the revision stood for when it was last downloaded."""
        try:
            is_pinned = _COMMIT.fullmatch(self._revision)
            return self.snapshot(self._revision if is_pinned else self._ref.read_text())
        except (OSError, ValueError):
            return None

    def whole_snapshot(self) -> Path | None:
        """The revision's latest download that has all its weights."""
        current = self.current_snapshot()
        if current is None or _is_whole(current):
            return current
        if self._revision != "main":
            return None
        # Other programs move the ref as soon as they have one file of a new commit.
        with contextlib.suppress(OSError, ValueError):
            named = {ref.read_text() for ref in self._ref.parent.rglob("*") if ref.is_file()}
            earlier = [path for path in current.parent.iterdir() if path.name not in named]
            return max(filter(_is_whole, earlier), key=os.path.getmtime, default=None)
        return None

    def record(self, snapshot: Path) -> None:
        """Points the revision at `snapshot`, unless that would trade whole weights for none."""
        current = self.current_snapshot()
        if current == snapshot or (current and _is_whole(current) and not _is_whole(snapshot)):
            return
        with contextlib.suppress(OSError):  # the cache may be read-only
            self._ref.parent.mkdir(parents=True, exist_ok=True)
            new_ref = self._folder / f"ref-{os.urandom(8).hex()}"
            new_ref.write_text(snapshot.name)
            new_ref.replace(self._ref)

    def has_blob(self, etag: str | None) -> bool:
        return (self._folder / "blobs" / str(etag)).exists()

    def blob_bytes(self) -> int:
        """Unfinished downloads count too, so this changes as long as bytes arrive."""
        total = 0
        for blob in self._folder.glob("blobs/*"):
            with contextlib.suppress(OSError):  # it was finished, and renamed
                total += blob.stat().st_size
        return total


def _is_whole(snapshot: Path) -> bool:
    try:
        if has_whole_weights(snapshot):
            return True
        return is_bundle(snapshot) and all(
            (snapshot / name).is_file() for name in Bundle.read(snapshot).manifest.files
        )
    except EngineboxError:
        return False
