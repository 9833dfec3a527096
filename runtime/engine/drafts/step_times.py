"""How long a model takes for a step of a given number of tokens, learnt from the steps that it runs."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from typing import NamedTuple

_SAMPLES_KEPT = 5
# Larger steps are lumped together by powers of two.
_EXACT_SIZES = 32


class _Sample(NamedTuple):
    tokens: int
    seconds: float


class StepTimes:
    """A step's time is flat while memory limits it, and then rises with its tokens, so the curve is convex.

    Noise only ever adds time. So the curve is the lower convex hull of each size's quickest recent step.
    """

    def __init__(self) -> None:
        self._recent: dict[int, deque[_Sample]] = {}
        self._quickest: dict[int, _Sample] = {}
        self._hull: list[_Sample] = []

    def covers(self, tokens: int) -> bool:
        """Whether a step that small has been timed. Until then, nothing tells what more tokens cost."""
        return bool(self._quickest) and min(self._quickest.values()).tokens <= tokens

    def add(self, tokens: int, seconds: float) -> None:
        size = tokens if tokens <= _EXACT_SIZES else _EXACT_SIZES + tokens.bit_length()
        recent = self._recent.setdefault(size, deque(maxlen=_SAMPLES_KEPT))
        recent.append(_Sample(tokens, seconds))
        quickest = min(recent, key=lambda sample: sample.seconds / sample.tokens)
        if self._quickest.get(size) != quickest:
            self._quickest[size] = quickest
            self._hull = _rising_lower_hull(sorted(self._quickest.values()))

    def seconds(self, tokens: int) -> float:
        """Needs one sample. Past the largest, the curve goes straight on."""
        hull = self._hull
        if len(hull) == 1 or tokens <= hull[0].tokens:
            return hull[0].seconds
        after = min(bisect_left(hull, (tokens,)), len(hull) - 1)
        left, right = hull[after - 1], hull[after]
        return left.seconds + (tokens - left.tokens) * _slope(left, right)


def _rising_lower_hull(samples: list[_Sample]) -> list[_Sample]:
    """It starts at the quickest sample: a smaller step cannot really be slower."""
    first = samples.index(min(samples, key=lambda sample: sample.seconds))
    hull: list[_Sample] = []
    for sample in samples[first:]:
        while len(hull) > 1 and _slope(hull[-2], hull[-1]) >= _slope(hull[-1], sample):
            hull.pop()
        hull.append(sample)
    return hull


def _slope(left: _Sample, right: _Sample) -> float:
    return (right.seconds - left.seconds) / (right.tokens - left.tokens)
