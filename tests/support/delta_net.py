"""The gated delta net on random numbers, in float64.

benchmarks/gpu_check.py uses this too, on machines that have only NumPy, torch, Triton and cuda-bindings.
"""

import itertools

import torch
from torch.nn import functional

from enginebox.trt_plugins.interface import DeltaNetAttributes


def attributes(key_heads, value_heads, key_dim, value_dim, taps=4):
    tail = (taps - 1) * (2 * key_heads * key_dim + value_heads * value_dim)
    size = value_heads * key_dim * (value_dim + -value_dim % 32) + tail
    return DeltaNetAttributes(0, key_heads, value_heads, key_dim, value_dim, taps, size + -size % 16, 1e-6)


QWEN3_5_9B = attributes(16, 32, 128, 128)
RAGGED = attributes(2, 4, 24, 20)
"""As in the tiny checkpoints, so that the tests compile its kernels only once."""


class Problem:
    """Random weights, and random projections for any number of sequences."""

    def __init__(self, net, dtype=torch.float32):
        self.net, self.dtype = net, dtype
        self._random = torch.Generator().manual_seed(0)
        # From heads that remember thousands of tokens to heads that forget at once.
        rates = torch.logspace(-3, 1.2, net.value_heads)
        self.weights = {
            "convolution": self._normal(net.taps, net.channels) / 2,
            "decay": torch.stack([rates, self._normal(net.value_heads)]),
            "norm": 1 + self._normal(net.value_dim) / 4,
        }

    def sequence(self, length):
        """Its tokens have much in common, as real ones do, so their writes interfere."""
        width = self.net.input_size
        return (self._normal(width) + self._normal(length, width)).to(self.dtype)

    def expected(self, projected):
        net, heads, length = self.net, self.net.value_heads, len(projected)
        convolution, (rates, step_bias), norm = (each.double() for each in self.weights.values())
        inputs, gates, strengths, steps = projected.double().split(
            [net.channels, heads * net.value_dim, heads, heads], dim=1
        )
        windows = functional.pad(inputs, (0, 0, net.taps - 1, 0)).unfold(0, net.taps, 1)
        key_size = net.key_heads * net.key_dim
        *units, values = functional.silu((windows * convolution.T).sum(-1)).split(
            [key_size, key_size, heads * net.value_dim], dim=1
        )
        queries, keys = (
            (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(
                heads // net.key_heads, dim=1
            )
            for each in (unit.reshape(length, -1, net.key_dim) for unit in units)
        )
        decays = torch.exp(-rates * functional.softplus(steps + step_bias))
        state = torch.zeros(heads, net.key_dim, net.value_dim, dtype=torch.float64)
        results = []
        for query, key, value, strength, decay in zip(
            queries, keys, values.reshape(length, heads, -1), strengths.sigmoid(), decays, strict=True
        ):
            state = state * decay[:, None, None]
            error = value - (key[:, :, None] * state).sum(1)
            state = state + key[:, :, None] * (strength[:, None] * error)[:, None]
            results.append((query[:, :, None] * state).sum(1) * net.key_dim**-0.5)
        normalised = functional.rms_norm(torch.stack(results), [net.value_dim], norm, net.epsilon)
        return normalised.flatten(1) * functional.silu(gates)

    def _normal(self, *shape):
        return torch.randn(shape, generator=self._random)


def step_inputs(parts, slots):
    return {
        "projected": torch.cat(parts),
        "query_starts": torch.tensor(list(itertools.accumulate(map(len, parts), initial=0))).int(),
        "state_slots": torch.tensor(slots).int(),
    }
