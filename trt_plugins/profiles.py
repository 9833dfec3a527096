"""The step sizes that an engine is built for. The builder and the runtime both know a profile by its place here."""

from __future__ import annotations

from typing import NamedTuple

MAX_TOKENS = 8192
MAX_SEQUENCES = 1024


class TokenRange(NamedTuple):
    typical: int
    """TensorRT picks the kernels that are fastest at this size."""
    most: int


# A kernel that is best for a few tokens is slow for hundreds, so each range spans a factor of about four.
PROFILES = (
    TokenRange(4, 8),
    TokenRange(24, 32),
    TokenRange(96, 128),
    TokenRange(256, 512),
    TokenRange(2048, MAX_TOKENS),
)


def profile_for(tokens: int) -> int:
    return next(index for index, profile in enumerate(PROFILES) if tokens <= profile.most)
