"""The KV pool on the device, and the launches that make up one layer's attention."""

from __future__ import annotations

from typing import NamedTuple

from .cubins import Cubins
from .driver import Device
from .interface import MAX_SPLITS, KernelShape, LayerAttributes

_NO_WINDOW = 1 << 30
# Enough decode programs to fill every multiprocessor several times over, so that no last wave runs half empty.
_PROGRAMS_PER_MULTIPROCESSOR = 8


def _layer_block_bytes(shape: KernelShape, cache_dtype: str) -> int:
    """A layer's pool is [blocks, kv_heads, keys and values, block_size, head_dim]."""
    return shape.num_kv_heads * 2 * shape.block_size * shape.head_dim * (1 if cache_dtype == "fp8" else 2)


class Batch(NamedTuple):
    """Device addresses of the operation's tensors, and their sizes."""

    qkv: int
    slots: int
    query_starts: int
    context_lens: int
    block_tables: int
    position_terms: int
    output: int
    tokens: int
    sequences: int
    table_width: int


class PagedAttention:
    def __init__(
        self, device: Device, cubins: Cubins, cache_dtype: str, num_layers: int, num_blocks: int
    ) -> None:
        self._shape = shape = cubins.index.shape
        self._num_layers = num_layers
        self._block_bytes = _layer_block_bytes(shape, cache_dtype)
        self._layer_bytes = num_blocks * self._block_bytes
        self.pool_bytes = num_layers * self._layer_bytes
        self.pool = device.allocate(self.pool_bytes)

        self._write_cache = cubins.load(f"write_cache.{cache_dtype}")
        self._prefill = cubins.load(f"prefill.{cache_dtype}")
        self._decode = cubins.load(f"decode.{cache_dtype}")
        self._merge_splits = cubins.load("merge_splits")
        self._copy_blocks = cubins.load("copy_blocks")

        # Splitting stops once there are this many programs, so it at most doubles their number.
        self._wanted_programs = device.multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR
        partial_rows = 2 * self._wanted_programs * (shape.num_heads // shape.num_kv_heads)
        self._partials = device.allocate(partial_rows * shape.head_dim * 4)
        self._log_totals = device.allocate(partial_rows * 4)

    def enqueue(self, layer: LayerAttributes, batch: Batch, stream: int, has_prompts: bool = True) -> None:
        """Launches depend on sizes alone, never on lengths, so a captured graph fits any batch of those sizes."""
        kv_heads = self._shape.num_kv_heads
        splits = min(MAX_SPLITS, -(-self._wanted_programs // (batch.sequences * kv_heads)))
        arguments: dict[str, float] = {
            **batch._asdict(),
            "pool": self.pool + layer.layer * self._layer_bytes,
            "partials": self._partials,
            "log_totals": self._log_totals,
            "splits": splits,
            "window": min(layer.window or _NO_WINDOW, _NO_WINDOW),
            "scale": layer.scale,
            "soft_cap": layer.soft_cap,
            "rotary_gain": layer.rotary_gain,
        }
        self._write_cache.launch((batch.tokens, kv_heads, 1), stream, arguments)
        # Each of the two kernels skips the other's sequences.
        if has_prompts:
            tokens_per_tile = self._prefill.constants["ROWS"] // self._prefill.constants["GROUP"]
            tiles = batch.tokens // tokens_per_tile + batch.sequences
            self._prefill.launch((tiles * kv_heads, 1, 1), stream, arguments)
        self._decode.launch((kv_heads, splits, batch.sequences), stream, arguments)
        if splits > 1:
            self._merge_splits.launch((batch.sequences, self._shape.num_heads, 1), stream, arguments)

    def copy_blocks(self, pairs: int, count: int, stream: int) -> None:
        """`pairs` is the address of `count` int32 (from, to) pairs."""
        arguments: dict[str, float] = {
            "words": self.pool,
            "pairs": pairs,
            "layer_words": self._layer_bytes // 4,
            "block_words": self._block_bytes // 4,
        }
        self._copy_blocks.launch((count, self._num_layers, 1), stream, arguments)


class StepAttention(NamedTuple):
    """Attention for a step whose tensors are padded, with what the host knows of the real part."""

    attention: PagedAttention
    sequences: int
    has_prompts: bool

    def enqueue(self, layer: LayerAttributes, batch: Batch, stream: int) -> None:
        self.attention.enqueue(layer, batch._replace(sequences=self.sequences), stream, self.has_prompts)
