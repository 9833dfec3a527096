"""The launches that make up one layer's attention."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

from .cubins import Cubins, Kernel
from .driver import Device
from .interface import MAX_SPLITS, KernelShape, LayerAttributes, attention_kernel_name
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
    sinks: int = 0
    writes: bool = True
    """If not, `qkv` holds only queries, and the keys and values are those that an earlier node wrote."""


class _Kernels(NamedTuple):
    """Those for the layers of one shape."""

    shape: KernelShape
    write_cache: Kernel
    prefill: Kernel
    decode: Kernel
    merge_splits: Kernel


class PagedAttention:
    def __init__(self, device: Device, cubins: Cubins, pool: KVPool) -> None:
        self.pool = pool
        shapes = cubins.index.shape, *cubins.index.other_shapes
        names = f"write_cache.{pool.dtype}", f"prefill.{pool.dtype}", f"decode.{pool.dtype}", "merge_splits"
        self._kernel_sets = [
            _Kernels(shape, *(cubins.load(attention_kernel_name(name, number)) for name in names))
            for number, shape in enumerate(shapes)
        ]
        self._chosen: dict[tuple[LayerAttributes, bool], _Kernels] = {}

        # Splitting stops once there are this many programs, so it at most doubles their number.
        self._wanted_programs = device.multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR
        largest_group = max(shape.num_heads // shape.num_kv_heads for shape in shapes)
        partial_rows = 2 * self._wanted_programs * largest_group
        self._partials = device.allocate(partial_rows * max(shape.head_dim for shape in shapes) * 4)
        self._log_totals = device.allocate(partial_rows * 4)

    def _kernels_for(self, layer: LayerAttributes, has_sinks: bool) -> _Kernels:
        if (layer, has_sinks) not in self._chosen:
            first = self._kernel_sets[0].shape
            needed = KernelShape.of(layer, has_sinks, first.dtype, first.block_size)
            self._chosen[layer, has_sinks] = next(
                each for each in self._kernel_sets if each.shape.serves(needed)
            )
        return self._chosen[layer, has_sinks]

    def enqueue(self, layer: LayerAttributes, batch: Batch, stream: int, has_prompts: bool = True) -> None:
        """Launches depend on sizes alone, never on lengths, so a captured graph fits any batch of those sizes."""
        kernels, kv_heads = self._kernels_for(layer, bool(batch.sinks)), layer.num_kv_heads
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
        kernels.write_cache.launch((batch.tokens, kv_heads, 1), stream, arguments)
        # Each of the two kernels skips the other's sequences.
        if has_prompts:
            tokens_per_tile = kernels.prefill.constants["ROWS"] // kernels.prefill.constants["GROUP"]
            tiles = batch.tokens // tokens_per_tile + batch.sequences
            kernels.prefill.launch((tiles * kv_heads, 1, 1), stream, arguments)
        kernels.decode.launch((kv_heads, splits, batch.sequences), stream, arguments)
        if splits > 1:
            kernels.merge_splits.launch((batch.sequences, layer.num_heads, 1), stream, arguments)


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
