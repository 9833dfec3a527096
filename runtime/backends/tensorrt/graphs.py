"""Which CUDA graphs are captured, and which of them a step replays.

A graph's launches have fixed sizes, so a step is padded to the next bucket of tokens. The kernels read the real
lengths from device memory, which lets one graph serve any mix of prompts and decoding.
"""

from __future__ import annotations

import bisect
from typing import NamedTuple

from ...options import Capacity

# A longer step takes so long on the device that launching it from Python costs nothing.
MAX_GRAPH_TOKENS = 512
_SMALL_BUCKETS = (1, 2, 4, 8, 12, 16, 24)
# Attention splits a context over more programs when there are few sequences, and a graph fixes that choice.
_SEQUENCE_BOUNDS = (8, 64)
# Before CUDA 12.4 (driver 550), every launch in a graph takes this much device memory.
_LEAN_GRAPHS_CUDA = 12040
_OLD_LAUNCH_BYTES = 64 << 10
_USUAL_LAUNCHES_PER_LAYER = 12


class GraphKey(NamedTuple):
    tokens: int
    sequences: int
    """The most that attention looks at."""
    has_prompts: bool
    """Whether a sequence may have several tokens."""


def token_buckets(capacity: Capacity) -> list[int]:
    """From 32 on there are four to each doubling, so padding adds less than a quarter."""
    largest = min(max(MAX_GRAPH_TOKENS, capacity.max_num_seqs), capacity.max_num_batched_tokens)
    sizes = list(_SMALL_BUCKETS)
    power = 32
    while power < largest:
        sizes += range(power, 2 * power, power // 4)
        power *= 2
    return [size for size in sizes if size < largest] + [largest]


class GraphKeys:
    def __init__(self, capacity: Capacity, cuda_version: int) -> None:
        self.buckets = token_buckets(capacity)
        self._max_sequences = capacity.max_num_seqs
        self._are_costly = cuda_version < _LEAN_GRAPHS_CUDA
        self._sequence_bounds = () if self._are_costly else _SEQUENCE_BOUNDS

    def for_step(self, tokens: int, sequences: int) -> GraphKey | None:
        if tokens > self.buckets[-1]:
            return None
        bucket = self.buckets[bisect.bisect_left(self.buckets, tokens)]
        most = min(bucket, self._max_sequences)
        if tokens == sequences:
            return GraphKey(bucket, most, has_prompts=False)
        bound = next((bound for bound in self._sequence_bounds if sequences <= bound), most)
        return GraphKey(bucket, min(bound, most), has_prompts=True)

    def all(self) -> list[GraphKey]:
        """Each that some step needs, smallest first."""
        keys = set()
        for tokens in range(1, self.buckets[-1] + 1):
            most = min(tokens, self._max_sequences)
            for sequences in (*self._sequence_bounds, tokens - 1, most):
                keys.add(self.for_step(tokens, max(1, min(sequences, most))))
        return sorted(key for key in keys if key)

    def forecast_bytes(self, num_layers: int) -> int:
        """Only for `inspect`: the backend measures them. With a newer driver they fit in the pool's headroom."""
        launches = len(self.all()) * num_layers * _USUAL_LAUNCHES_PER_LAYER
        return launches * _OLD_LAUNCH_BYTES if self._are_costly else 0
