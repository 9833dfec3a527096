"""Steers the routers of transformers' models, to measure what near ties between experts do to the logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..tensors import Array
from .near_ties import best_first, top_three_ways

# Float32 has no coarser twin to compare with, so scores that are off by about this share stand in for one.
_FLOAT32_NOISE = 1e-5


class RoutingProbe:
    """Three runs over the same tokens, each inside one of these contexts, in this order."""

    def __init__(self) -> None:
        self._exact: list[Array] = []
        self._rounded: list[Array] = []

    @property
    def has_routers(self) -> bool:
        return bool(self._exact)

    def exactly(self) -> TorchFunctionMode:
        """In float32. It records the scores, in place of those of any earlier run."""
        self._exact.clear()

        def choose(call: int, scores: Array, count: int) -> Array:
            self._exact.append(scores)
            return best_first(scores)[..., :count]

        return _SteeredTopK(choose)

    def with_same_choices(self) -> TorchFunctionMode:
        """In 16 bits, but with float32's experts, so that the result differs by rounding alone."""

        def choose(call: int, scores: Array, count: int) -> Array:
            self._rounded.append(scores)
            return best_first(self._exact[call])[..., :count]

        return _SteeredTopK(choose)

    def with_ties_reversed(self) -> TorchFunctionMode:
        """The runner-up takes the place of the last choice wherever rounding could swap the two."""

        def choose(call: int, scores: Array, count: int) -> Array:
            exact = self._exact[call]
            rounded = self._rounded[call] if self._rounded else _with_noise(exact)
            _, _, (_, chosen) = top_three_ways(rounded, exact, scores, count)
            return chosen

        return _SteeredTopK(choose)


class _SteeredTopK(TorchFunctionMode):  # type: ignore[misc]
    """Every router in transformers chooses with `topk` along the last axis, and nothing else there uses it."""

    def __init__(self, choose: Callable[[int, Array, int], Array]) -> None:
        super().__init__()
        self._choose = choose
        self._calls = 0

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        scores = arguments[0]
        chosen = self._choose(self._calls, scores.float().numpy().copy(), result.indices.shape[-1])
        self._calls += 1
        indices = torch.from_numpy(chosen.copy())
        return type(result)((scores.gather(-1, indices), indices))


def _with_noise(scores: Array) -> Array:
    noise = torch.randn(scores.shape, generator=torch.Generator().manual_seed(0))
    return scores * (1 + _FLOAT32_NOISE * noise.numpy())
