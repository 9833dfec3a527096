"""File hashes, remembered so that gigabytes of weights are read once per modification."""

from __future__ import annotations

import hashlib
from pathlib import Path

from ..util.progress import progress_bar
from .disk_cache import recall, remember

_READ_BYTES = 1 << 22
# Smaller files are hashed faster than their record is worth.
_REMEMBER_FROM_BYTES = 1 << 24


def file_digest(path: Path) -> str:
    """The file's SHA-256 in hex."""
    status = path.stat()
    if status.st_size < _REMEMBER_FROM_BYTES:
        return hashlib.sha256(path.read_bytes()).hexdigest()

    # No path in the key, so a record survives moving the file's folder.
    key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    record = "digests/" + "-".join(map(str, key))
    digest = recall(record).decode(errors="replace")
    if len(digest) != 2 * hashlib.sha256().digest_size:
        digest = _hash_in_pieces(path, status.st_size)
        remember(record, digest.encode())
    return digest


def _hash_in_pieces(path: Path, size: int) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file, progress_bar(f"Hashing {path.name}", size, unit="B") as bar:
        while piece := file.read(_READ_BYTES):
            digest.update(piece)
            bar.update(len(piece))
    return digest.hexdigest()
