"""A draw: picking one token from one row of logits. This is the definition that the GPU kernel follows.

Weights are exp((logit - max) / temperature). Top-k, top-p and min-p, in that order, each drop the weights
below a threshold, so ties stay together. The token is where the running sum of what is left, in id order,
passes `uniform` times its total.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

DRAW = np.dtype(
    [
        ("row", "<i4"),
        ("top_k", "<i4"),  # 0 keeps all
        ("temperature", "<f4"),  # 0 takes the best
        ("top_p", "<f4"),
        ("min_p", "<f4"),
        ("uniform", "<f4"),
        ("wants_logprob", "<i4"),
    ]
)

NO_TOKEN = -1
"""Drawn from a row that holds NaN or has no finite best."""

_FIRST_NUCLEUS_SIZE = 256


def random_key(seed: int, choice: int) -> int:
    return int(_splitmix(np.array([seed], np.uint64))[0]) ^ choice << 32


def keyed_uniforms(keys: NDArray[np.uint64], positions: list[int]) -> NDArray[np.float32]:
    """Numbers in [0, 1) that depend on nothing else, so batching and preemption cannot change them."""
    bits = _splitmix(keys ^ np.array(positions, np.uint64))
    return (bits >> np.uint64(40)).astype(np.float32) * np.float32(2.0**-24)


def _splitmix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)


def log_total(logits: NDArray[np.float32]) -> float:
    """What to subtract from a logit to get its logprob."""
    peak = logits.max()
    return float(peak + np.log(np.exp(logits - peak).sum()))


def draw_token(logits: NDArray[np.float32], draw: np.void) -> int:
    best = int(logits.argmax())
    if not math.isfinite(logits[best]):
        return NO_TOKEN
    if draw["temperature"] == 0:
        return best

    weights = np.exp((logits - logits[best]) / draw["temperature"])
    threshold = max(_threshold(weights, int(draw["top_k"]), float(draw["top_p"])), float(draw["min_p"]))
    candidates = np.flatnonzero(weights >= threshold) if threshold > 0 else None
    running = np.cumsum(weights if candidates is None else weights[candidates], dtype=np.float64)
    index = int(running.searchsorted(float(draw["uniform"]) * running[-1], side="right"))
    return index if candidates is None else int(candidates[index])


def _threshold(weights: NDArray[np.float32], top_k: int, top_p: float) -> float:
    threshold = 0.0
    if top_k:
        threshold = float(np.partition(weights, -top_k)[-top_k])
        weights = weights[weights >= threshold]
    if top_p >= 1:
        return threshold

    # The nucleus is usually small, so sort only as much of the top as it takes.
    wanted = top_p * weights.sum(dtype=np.float64)
    size = _FIRST_NUCLEUS_SIZE
    while True:
        top = weights if size >= len(weights) else np.partition(weights, -size)[-size:]
        descending = np.sort(top)[::-1]
        index = int(np.cumsum(descending, dtype=np.float64).searchsorted(wanted))
        if index < len(top) or top is weights:
            return float(descending[min(index, len(top) - 1)])
        size *= 16
