"""The launches that make up one layer's mixture of experts."""

from __future__ import annotations

import math
from typing import Any, Dict, NamedTuple, Sequence

from .cubins import Cubins, Kernel
from .driver import Device
from .expert_weights import ExpertLayer, ExpertMatrix
from .interface import PRODUCT_MULTIPLE
from .packed_products import tile_rows_for

Arguments = Dict[str, float]

# A shorter split would end before its pipeline of loads had filled.
_LEAST_SPLIT_CHUNKS = 4
# Routing is uneven, and an expert that overflows a tile has its weights read again.
_TILE_HEADROOM = 1.5
# With this many experts to each pair, so few pairs share one that sorting would cost more than it saves.
_SPARSE_EXPERTS_PER_PAIR = 4
_TILE_WORDS = 3
# Each activation as x * sigmoid(x * (alpha + beta * x**2 + gamma * x**4)). That for gelu is a fit, within 3e-5.
_SLOPES = {
    "silu": (1.0, 0.0, 0.0),
    "relu": (1e30, 0.0, 0.0),
    "gelu_tanh": (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715, 0.0),
    "gelu": (1.5950158, 0.0740113, -0.000703),
}


def expert_tile_rows(matrix: ExpertMatrix, gpu_arch: str) -> tuple[int, ...]:
    """With 16-bit weights a tile of 64 rows still waits for memory, so one of 32 would gain nothing."""
    return tile_rows_for(gpu_arch) if matrix.code else (16, 64, 128)


def layer_tile_rows(layer: ExpertLayer, gpu_arch: str) -> list[int]:
    """The two products share their tiles."""
    gate_up, down = (expert_tile_rows(matrix, gpu_arch) for matrix in (layer.gate_up, layer.down))
    return sorted(set(gate_up) & set(down))


def scratch_bytes(layers: Sequence[ExpertLayer], max_tokens: int) -> tuple[int, int]:
    """For the pairs' hidden activations, and for their gathered inputs and later their outputs."""
    hidden = max(layer.top_k * layer.down.inputs for layer in layers)
    rows = max(layer.top_k * max(layer.gate_up.inputs, layer.down.outputs) for layer in layers)
    return 2 * max_tokens * hidden, 2 * max_tokens * rows


class Routed(NamedTuple):
    """Device addresses of the operation's tensors, and the number of rows in each."""

    x: int
    expert_ids: int
    gains: int
    output: int
    tokens: int


class _Projection(NamedTuple):
    """What a product needs to know of a matrix, worked out once."""

    kernels: dict[int, Kernel]
    outputs: int
    chunks: int
    arguments: Arguments


class _Layer(NamedTuple):
    layout: ExpertLayer
    gate_up: _Projection
    down: _Projection
    arguments: Arguments


class Experts:
    """One engine's kernels and scratch memory. `addresses` says where each layer's records lie on the device."""

    def __init__(
        self,
        device: Device,
        cubins: Cubins,
        layers: Sequence[ExpertLayer],
        addresses: Sequence[int],
        max_tokens: int,
    ) -> None:
        self._multiprocessors = device.multiprocessors
        self._gpu_arch = cubins.index.gpu_arch
        # All now, since nothing can be loaded or allocated while a graph is being captured.
        names = [name for name in cubins.index.kernels if name.startswith("expert_")]
        self._products = {name: cubins.load(name) for name in names}
        self._sort_pairs = cubins.load("sort_pairs")
        self._gate_splits = cubins.load("gate_splits")
        self._combine = cubins.load("combine_experts")
        self._gather = cubins.load("gather_inputs") if any(layer.gathers for layer in layers) else None

        self._hidden, self._rows = map(device.allocate, scratch_bytes(layers, max_tokens))
        most_pairs = max_tokens * max(layer.top_k for layer in layers)
        most_sums = max(
            self._wanted_programs(kernel) * kernel.constants["ROWS"] * kernel.constants["COLUMNS"]
            for kernel in self._products.values()
        )
        self._scratch = {
            "order": device.allocate(4 * most_pairs),
            "tiles": device.allocate(4 * _TILE_WORDS * most_pairs),
            "partials": device.allocate(4 * most_sums),
        }
        self._layers = [self._prepared(layer, address) for layer, address in zip(layers, addresses)]

    def enqueue(self, number: int, routed: Routed, stream: int) -> None:
        """Launches depend on the number of tokens alone, so they can be captured in a graph."""
        layer = self._layers[number]
        layout, pairs = layer.layout, routed.tokens * layer.layout.top_k
        arguments: Arguments = {**layer.arguments, **routed._asdict(), **_tiling(layer, routed.tokens)}
        if arguments["is_sorted"]:
            self._sort_pairs.launch((layout.experts, 1, 1), stream, arguments)

        arguments.update(layer.gate_up.arguments, pairs_per_row=layout.top_k)
        if self._gather and layout.gathers:
            _by_row(self._gather, pairs, layout.gate_up.inputs, stream, {**arguments, "output": self._rows})
            arguments.update(x=self._rows, pairs_per_row=1)
        arguments.update(output=self._hidden)
        self._multiply(layer.gate_up, arguments, stream)
        if arguments["splits"] > 1:
            _by_row(self._gate_splits, pairs, layout.down.inputs, stream, arguments)

        arguments.update(layer.down.arguments, x=self._hidden, pairs_per_row=1, output=self._rows)
        self._multiply(layer.down, arguments, stream)
        arguments.update(x=self._rows, output=routed.output)
        _by_row(self._combine, routed.tokens, layout.hidden_size, stream, arguments)

    def _multiply(self, projection: _Projection, arguments: Arguments, stream: int) -> None:
        """Leaves the number of splits in `arguments`."""
        kernel = projection.kernels[int(arguments["tile_rows"])]
        programs = int(arguments["tile_count"]) * -(-projection.outputs // kernel.constants["COLUMNS"])
        # Rounded down: a few programs more than fit at once would run as a second, nearly empty wave.
        most_splits = min(
            self._wanted_programs(kernel) // programs,
            projection.chunks // _LEAST_SPLIT_CHUNKS,
            kernel.constants["MAX_SPLITS"],
        )
        split_chunks = -(-projection.chunks // max(most_splits, 1))
        splits = -(-projection.chunks // split_chunks)
        arguments.update(split_chunks=split_chunks, splits=splits)
        kernel.launch((programs, splits, 1), stream, arguments)

    def _wanted_programs(self, kernel: Kernel) -> int:
        """A small tile of packed weights has few bytes in flight, so it takes more of them to keep the memory busy."""
        is_light = kernel.constants["IS_PACKED"] and kernel.constants["ROWS"] <= 32
        return self._multiprocessors * (4 if is_light else 2)

    def _prepared(self, layer: ExpertLayer, address: int) -> _Layer:
        places = _field_addresses(layer.record, address)
        slopes = _SLOPES[layer.activation] if layer.limit is None else (layer.alpha, 0.0, 0.0)
        arguments: Arguments = {
            **self._scratch,
            "sources": places["sources"],
            "record_sixteens": layer.record.itemsize // 16,
            "experts": layer.experts,
            "top_k": layer.top_k,
            "hidden_size": layer.hidden_size,
            **dict(zip(("alpha", "beta", "gamma"), slopes)),
            "limit": math.inf if layer.limit is None else layer.limit,
            "up_shift": layer.limit is not None,
        }
        heights = layer_tile_rows(layer, self._gpu_arch)
        gate_up = self._projection(layer.gate_up, places["gate_up"], heights, is_gated=True)
        down = self._projection(layer.down, places["down"], heights, is_gated=False)
        return _Layer(layer, gate_up, down, arguments)

    def _projection(
        self, matrix: ExpertMatrix, address: int, heights: list[int], is_gated: bool
    ) -> _Projection:
        names = {rows: f"{matrix.kernel_family}.{rows}" for rows in heights}
        kernels = {rows: self._products[name] for rows, name in names.items() if name in self._products}
        arguments: Arguments = {
            **_field_addresses(matrix.record, address),
            "output_sixteens": matrix.outputs // PRODUCT_MULTIPLE,
            "input_sixteens": matrix.inputs // PRODUCT_MULTIPLE,
            "group_size": matrix.group_size,
            "is_gated": is_gated,
        }
        return _Projection(kernels, matrix.outputs, matrix.chunks, arguments)


def _tiling(layer: _Layer, tokens: int) -> Arguments:
    """The tiles' height suits the rows that an expert can expect. Their number is enough for any routing."""
    experts, pairs = layer.layout.experts, tokens * layer.layout.top_k
    heights = list(layer.gate_up.kernels)
    expected_rows = min(tokens, _TILE_HEADROOM * pairs / experts)
    tile_rows = next((rows for rows in heights if expected_rows <= rows), heights[-1])
    is_sorted = tokens > 1 and _SPARSE_EXPERTS_PER_PAIR * pairs > experts
    tile_count = min(pairs, pairs // tile_rows + experts) if is_sorted else pairs
    return {"pairs": pairs, "tile_rows": tile_rows, "tile_count": tile_count, "is_sorted": is_sorted}


def _by_row(kernel: Kernel, rows: int, width: int, stream: int, arguments: Arguments) -> None:
    kernel.launch((rows, -(-width // kernel.constants["CHUNK"]), 1), stream, arguments)


def _field_addresses(record: Any, address: int) -> dict[str, int]:
    return {name: address + offset for name, (_, offset) in record.fields.items()}
