"""What passes between a gateway and a replica."""

from __future__ import annotations

from dataclasses import dataclass

# These describe one connection, so a relay must not pass them on.
HOP_HEADERS = frozenset(
    ("connection", "content-length", "expect", "host", "keep-alive", "te", "transfer-encoding", "upgrade")
)


@dataclass(frozen=True)
class Call:
    method: str
    target: str
    """The path and query, still percent-encoded."""
    headers: list[tuple[str, str]]
    body: bytes


@dataclass(frozen=True)
class Head:
    """The first item of a reply. With no `body`, a stream's events follow as bytes."""

    replica: str
    status: int
    headers: list[tuple[str, str]]
    body: bytes | None
