"""Compiles the kernels of a graph's gated delta nets. No GPU is needed."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable

import triton

from .assembler import TRITON_TYPES, Compiled, Tiling, compile_fitting
from .delta_net import KERNEL_PREFIX
from .errors import GpuError
from .interface import DeltaNetAttributes
from .kernels import delta_net

_PARAMETER_TYPES = {
    "*i32": "query_starts state_slots",
    "*fp32": "convolution decay norm states log_decays",
    "i32": "sequences has_prompts",
    "fp32": "query_scale epsilon",
}
_ACTIVATIONS = ("projected", "mixed", "output", "solutions", "scores")
_MAX_KEY_DIM = 256
_MIN_DOT_SIZE = 16
# Up to here, as with drafts, a chunk would be mostly empty, and the tokens go one by one.
_FEW_TOKENS = 8


def compile_delta_nets(
    layers: Iterable[DeltaNetAttributes], dtype: str, gpu_arch: str
) -> dict[str, Compiled]:
    """By the names under which `DeltaNets` looks for them."""
    shapes = {replace(layer, layer=0) for layer in layers}
    if not shapes:
        return {}
    shape, *others = shapes
    if others:
        raise GpuError("The GPU kernels need the same sizes in every recurrent layer. Use --target cpu.")
    if shape.key_dim > _MAX_KEY_DIM:
        raise GpuError(
            f"The GPU kernels take recurrent keys of up to {_MAX_KEY_DIM} elements, not {shape.key_dim}. "
            "Use --target cpu."
        )
    types = {name: kind for kind, names in _PARAMETER_TYPES.items() for name in names.split()}
    types.update(dict.fromkeys(_ACTIVATIONS, "*" + TRITON_TYPES[dtype]))
    constants = _constants(shape, gpu_arch)
    return {
        KERNEL_PREFIX + name: compile_fitting(getattr(delta_net, name), types, constants, tilings, gpu_arch)
        for name, tilings in _tilings(shape, constants).items()
    }


def _constants(shape: DeltaNetAttributes, gpu_arch: str) -> dict[str, int]:
    return {
        "KEY_HEADS": shape.key_heads,
        "VALUE_HEADS": shape.value_heads,
        "KEY_DIM": shape.key_dim,
        "PADDED_KEY_DIM": max(_MIN_DOT_SIZE, triton.next_power_of_2(shape.key_dim)),
        "VALUE_DIM": shape.value_dim,
        "PADDED_VALUE_DIM": max(_MIN_DOT_SIZE, triton.next_power_of_2(shape.value_dim)),
        "CHANNELS": shape.channels,
        "WIDTH": shape.input_size,
        "TAPS": shape.taps,
        "TAIL_START": shape.output_size * shape.key_dim,
        "STATE_SIZE": shape.state_size,
        # The longer one fits in registers only where the tensor cores read shared memory.
        "CHUNK": 64 if gpu_arch == "sm90" else 32,
        "FEW_TOKENS": _FEW_TOKENS,
    }


def _tilings(shape: DeltaNetAttributes, constants: dict[str, int]) -> dict[str, list[Tiling]]:
    """Best first."""
    keys, values = constants["PADDED_KEY_DIM"], constants["PADDED_VALUE_DIM"]
    # A warp takes 16 rows of the state, the height of a tensor core's tile. If that spills, two warps share them.
    chunk_rows = [rows for rows in (64, 32, 16) if rows <= min(values, constants["CHUNK"])]
    state_rows = min(values, 4096 // keys)
    return {
        # A tile must be as long as the tail, since only a sequence's first one may read that.
        "convolve": [Tiling({"TOKENS": max(16, shape.taps), "ROWS": 512 // keys}, warps=2)],
        # 16 floats of state for each thread. One sequence of Qwen3.5-9B makes 128 programs.
        "recur": [Tiling({"ROWS": state_rows}, max(1, state_rows * keys // 512))],
        "solve_chunks": [Tiling({}, constants["CHUNK"] // 16)],
        "recur_by_chunks": [
            Tiling({"ROWS": rows}, rows // rows_per_warp, stages)
            for rows in chunk_rows
            for stages in (2, 1)
            for rows_per_warp in (16, 8)
        ],
        "gate_heads": [Tiling({"ROWS": max(1, 1024 // values)}, warps=4)],
    }
