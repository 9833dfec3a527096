"""A NumPy version of what `Target.experts` computes."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ..model.spec import SwigluClamp
from ..tensors import Array

Projection = Callable[[int, Array], Array]
"""Multiplies float32 rows by one of an expert's matrices, and adds its bias."""


def mixture(
    x: Array,
    expert_ids: Array,
    gains: Array,
    gate_up: Projection,
    down: Projection,
    activation: str,
    clamp: SwigluClamp | None = None,
) -> Array:
    """Sums are in float32, and the hidden values and the result are rounded to the type of `x`.

    Only the chosen experts are asked for, each once.
    """
    outputs = np.empty((*expert_ids.shape, x.shape[1]), np.float32)
    for expert in np.unique(expert_ids).tolist():
        rows, choices = np.nonzero(expert_ids == expert)
        gate, up = np.split(gate_up(expert, x[rows].astype(np.float32)), 2, axis=1)
        hidden = _gated(gate, up, activation, clamp).astype(x.dtype)
        outputs[rows, choices] = down(expert, hidden.astype(np.float32))
    return (outputs * gains[:, :, None]).sum(1).astype(x.dtype)


def _gated(gate: Array, up: Array, activation: str, clamp: SwigluClamp | None) -> Array:
    if clamp:
        gate = np.minimum(gate, clamp.limit)
        return gate * _sigmoid(clamp.alpha * gate) * (np.clip(up, -clamp.limit, clamp.limit) + 1)
    return gate * _PASSED_SHARE[activation](gate) * up


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(x / 2)


# Each activation is its input times this.
_PASSED_SHARE: dict[str, Callable[[Array], Array]] = {
    "silu": _sigmoid,
    "relu": lambda x: x > 0,
    "gelu": lambda x: 0.5 + 0.5 * np.vectorize(math.erf, otypes=[np.float32])(x / math.sqrt(2)),
    "gelu_tanh": lambda x: _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}
