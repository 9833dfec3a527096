"""The launches that make up one layer's gated delta net."""

from __future__ import annotations

from typing import NamedTuple

from .cubins import Cubins, Kernel
from .driver import Device
from .interface import DeltaNetAttributes

KERNEL_PREFIX = "delta_net."


class DeltaNetBatch(NamedTuple):
    """Device addresses of the operation's tensors and of the layer's state slots, and the step's sizes."""

    projected: int
    convolution: int
    decay: int
    norm: int
    query_starts: int
    state_slots: int
    states: int
    output: int
    tokens: int
    sequences: int
    has_prompts: bool
    """Whether any sequence may have more than one token."""


class DeltaNets:
    """One engine's kernels and scratch memory. Its layers run in order, on one stream."""

    def __init__(self, device: Device, cubins: Cubins, max_tokens: int) -> None:
        self._convolve = cubins.load(KERNEL_PREFIX + "convolve")
        self._recur = cubins.load(KERNEL_PREFIX + "recur")
        self._solve_chunks = cubins.load(KERNEL_PREFIX + "solve_chunks")
        self._recur_by_chunks = cubins.load(KERNEL_PREFIX + "recur_by_chunks")
        self._gate_heads = cubins.load(KERNEL_PREFIX + "gate_heads")
        sizes = self._solve_chunks.constants
        self._chunk = sizes["CHUNK"]
        heads = max_tokens * sizes["VALUE_HEADS"]
        self._scratch = {
            "mixed": device.allocate(2 * max_tokens * sizes["CHANNELS"]),
            "solutions": device.allocate(2 * heads * self._chunk),
            "scores": device.allocate(2 * heads * self._chunk),
            "log_decays": device.allocate(4 * heads),
        }

    def enqueue(self, layer: DeltaNetAttributes, batch: DeltaNetBatch, stream: int) -> None:
        """Launches depend on sizes alone, never on lengths, so a captured graph fits any batch of those sizes."""
        arguments: dict[str, float] = {
            **batch._asdict(),
            **self._scratch,
            "query_scale": layer.key_dim**-0.5,
            "epsilon": layer.epsilon,
        }
        heads, sequences = layer.value_heads, batch.sequences
        later_tiles = batch.tokens // self._convolve.constants["TOKENS"] if batch.has_prompts else 0
        channel_tiles = _tiles(self._convolve, -(-layer.channels // layer.key_dim))
        self._convolve.launch((sequences + later_tiles, channel_tiles, 1), stream, arguments)
        # Each of the two recurrences skips the other's sequences.
        if batch.has_prompts and batch.tokens > self._recur.constants["FEW_TOKENS"]:
            self._solve_chunks.launch((sequences + batch.tokens // self._chunk, heads, 1), stream, arguments)
            grid = _tiles(self._recur_by_chunks, layer.value_dim), heads, sequences
            self._recur_by_chunks.launch(grid, stream, arguments)
        self._recur.launch((_tiles(self._recur, layer.value_dim), heads, sequences), stream, arguments)
        self._gate_heads.launch((batch.tokens, _tiles(self._gate_heads, heads), 1), stream, arguments)


def _tiles(kernel: Kernel, rows: int) -> int:
    return -(-rows // kernel.constants["ROWS"])
