"""The launches that make up one layer's attention."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

from .cubins import Cubins
from .driver import Device
from .interface import MAX_SPLITS, LayerAttributes
from .kv_pool import KVPool

_NO_WINDOW = 1 << 30
# Enough decode programs to fill every multiprocessor several times over, so that no last wave runs half empty.
_PROGRAMS_PER_MULTIPROCESSOR = 8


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
    writes: bool = True
    """If not, `qkv` holds only queries, and the keys and values are those that an earlier node wrote."""


class PagedAttention:
    def __init__(self, device: Device, cubins: Cubins, pool: KVPool) -> None:
        self._shape = shape = cubins.index.shape
        self.pool = pool
        self._write_cache = cubins.load(f"write_cache.{pool.dtype}")
        self._prefill = cubins.load(f"prefill.{pool.dtype}")
        self._decode = cubins.load(f"decode.{pool.dtype}")
        self._merge_splits = cubins.load("merge_splits")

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
            "pool": self.pool.address_of(layer.layer),
            "pool_width": self.pool.width,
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


class StepAttention(NamedTuple):
    """Attention for a step whose tensors are padded, with what the host knows of the real part."""

    attention: PagedAttention
    sequences: int
    has_prompts: bool
    groups: Sequence[tuple[int, int]]
    """The addresses of each group's slots and block tables. The graph knows only the first group's."""
    states: Mapping[int, int]
    """The address of each recurrent layer's [slots, state_size]."""

    def enqueue(self, layer: LayerAttributes, batch: Batch, stream: int) -> None:
        slots, tables = self.groups[self.attention.pool.group_of(layer.layer)]
        batch = batch._replace(sequences=self.sequences, slots=slots, block_tables=tables)
        self.attention.enqueue(layer, batch, stream, self.has_prompts)
