"""Finds where rounding could make a router choose another expert, which moves logits far more than rounding does."""

from __future__ import annotations

import numpy as np

from ..tensors import Array

# A lead of fewer than this many times what rounding does to leads is a near tie.
_NOISE_MARGIN = 4


def top_three_ways(rounded: Array, exact: Array, contrary: Array, count: int) -> list[tuple[Array, Array]]:
    """TopK's values and indices along the last axis, given the scores in each of three evaluations.

    The rounded one follows the exact one's choices, so that it differs by rounding alone. The contrary one chooses
    for itself, but takes the runner-up wherever the exact one's last choice is a near tie.
    """
    ranking = best_first(exact)
    chosen = ranking[..., :count]
    if count < exact.shape[-1]:
        rivals = ranking[..., count - 1 : count + 1]
        lead = _lead(exact, rivals)
        with np.errstate(invalid="ignore"):  # a barred runner-up is infinitely far behind
            changes = np.abs(_lead(rounded, rivals) - lead)
        changes[~np.isfinite(changes)] = 0  # an overflow is reported elsewhere
        is_near = lead <= _NOISE_MARGIN * np.maximum(changes, np.sqrt(np.mean(changes**2)))
        is_last_choice = np.arange(exact.shape[-1]) == rivals[..., :1]
        other = best_first(np.where(is_near & is_last_choice, -np.inf, contrary))[..., :count]
    else:
        other = chosen
    return [
        (np.take_along_axis(scores, indices, -1), indices)
        for scores, indices in ((rounded, chosen), (exact, chosen), (contrary, other))
    ]


def best_first(scores: Array) -> Array:
    """Of equal scores the lower number wins, as in our graphs."""
    return np.argsort(-scores, axis=-1, kind="stable")


def _lead(scores: Array, rivals: Array) -> Array:
    return -np.diff(np.take_along_axis(scores, rivals, -1).astype(np.float64))
