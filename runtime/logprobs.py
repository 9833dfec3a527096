"""Logprobs as they are reported: the model's own, before penalties and temperature."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .draws import log_total
from .messages import TopLogprobs

if TYPE_CHECKING:
    from numpy.typing import NDArray

# JSON has no infinity; OpenAI reports impossible tokens this way.
_LOWEST = np.float32(-9999)

NOT_FINITE = "No token can be drawn: the logits are not finite."


def logprobs_of(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    total = log_total(logits)
    if not np.isfinite(total):
        raise FloatingPointError(NOT_FINITE)
    return np.maximum(logits - np.float32(total), _LOWEST)


def best_ids(scores: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """Best first, and the lower id first among equals."""
    if count == 1:
        return np.array([scores.argmax()])
    count = min(count, len(scores))
    best = np.sort(np.argpartition(scores, -count)[-count:])
    return best[np.argsort(-scores[best], kind="stable")]


def top_logprobs(logprobs: NDArray[np.float32], count: int | None) -> TopLogprobs | None:
    if not count:
        return None
    ranked = best_ids(logprobs, count)
    return list(zip(ranked.tolist(), logprobs[ranked].tolist()))
