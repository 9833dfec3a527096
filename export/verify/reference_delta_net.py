"""The gated delta net in NumPy, a token at a time, for one whole sequence."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

from ...trt_plugins.interface import DeltaNetAttributes
from ..graph.onnx_writer import DOMAIN
from ..tensors import Array

_UNIT_EPSILON = 1e-6


class GatedDeltaNet(OpRun):
    op_domain = DOMAIN

    def _run(
        self,
        projected: Array,
        convolution: Array,
        decay: Array,
        norm: Array,
        *steps: Array,
        **attributes: Any,
    ) -> tuple[Array]:
        net = DeltaNetAttributes(
            **{field.name: attributes[field.name] for field in fields(DeltaNetAttributes)}
        )
        tokens, heads = len(projected), net.value_heads
        ends = np.cumsum([net.channels, net.output_size, heads])
        inputs, gates, strengths, time_steps = np.split(projected.astype(np.float32), ends, axis=1)

        padded = np.pad(inputs, ((net.taps - 1, 0), (0, 0)))
        mixed = _silu(
            np.sum([padded[tap : tap + tokens] * convolution[tap] for tap in range(net.taps)], axis=0)
        )
        # On a GPU these pass from one kernel to the next in the model's type.
        rounded = mixed.astype(projected.dtype).astype(np.float32)
        units, values = np.split(rounded, [2 * net.key_heads * net.key_dim], axis=1)
        units = units.reshape(tokens, 2, net.key_heads, net.key_dim)
        units = units / np.sqrt(np.square(units).sum(-1, keepdims=True) + _UNIT_EPSILON)
        queries, keys = np.repeat(units, heads // net.key_heads, axis=2).swapaxes(0, 1)

        rates, step_bias = decay
        results = _delta_rule(
            queries * net.key_dim**-0.5,
            keys,
            values.reshape(tokens, heads, -1),
            strengths=1 / (1 + np.exp(-strengths)),
            decays=np.exp(-rates * np.logaddexp(0, time_steps + step_bias)),
        )
        results *= norm / np.sqrt(np.square(results).mean(-1, keepdims=True) + net.epsilon)
        return ((results.reshape(tokens, -1) * _silu(gates)).astype(projected.dtype),)


def _delta_rule(queries: Array, keys: Array, values: Array, strengths: Array, decays: Array) -> Array:
    state = np.zeros((*keys.shape[1:], values.shape[-1]), np.float32)  # [heads, key, value]
    results = np.empty_like(values)
    for token in range(len(values)):
        key = keys[token][:, None]
        state *= decays[token][:, None, None]
        error = values[token][:, None] - key @ state
        state += key.swapaxes(1, 2) * (strengths[token][:, None, None] * error)
        results[token] = (queries[token][:, None] @ state)[:, 0]
    return results


def _silu(x: Array) -> Array:
    return x / (1 + np.exp(-x))
