"""The response header that names what was ignored in a request: unknown fields, and keywords of its schemas."""

from __future__ import annotations

from typing import Collection
from urllib.parse import quote

IGNORED_HEADER = b"x-enginebox-ignored"
OTHER_FIELD = "other"
"""The metric's label for a name that a client made up. Each label takes memory for good."""

# Proxies allow a reply's headers about 4 KB in all.
_MAX_CHARS = 1024
_MAX_PATH_CHARS = 80  # one always fits, even if each character takes twelve when encoded


def ignored_header(paths: Collection[str]) -> tuple[bytes, bytes]:
    """A path is the client's text, so it is percent-encoded. A long one keeps its end, which is the name."""
    listed: list[str] = []
    room = _MAX_CHARS
    for path in paths:
        shortened = path if len(path) <= _MAX_PATH_CHARS else f"...{path[-_MAX_PATH_CHARS:]}"
        entry = quote(shortened, safe="$", errors="backslashreplace") or '""'
        room -= len(entry) + len(", ")
        if room < 0:
            listed.append(f"({len(paths) - len(listed)} more)")
            break
        listed.append(entry)
    return IGNORED_HEADER, ", ".join(listed).encode()
