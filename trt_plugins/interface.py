"""What the graph, the plugin and the compiled kernels agree on."""

from __future__ import annotations

from typing import Dict, List, Tuple, Union

from msgspec import Struct

PLUGIN_NAME = "PagedAttention"
PLUGIN_NAMESPACE = "enginebox"
PLUGIN_VERSION = "1"
"""As ONNX graphs name the operation. Stored graphs ask for this one, so it must stay registered."""

KERNEL_INTERFACE_VERSION = "1"
"""Raise this when stored cubins or plans no longer suit the code that launches them; they are then rebuilt."""

KERNEL_INDEX = "index.json"
MAX_SPLITS = 64

SHARED_MEMORY_BYTES = {
    "sm80": 163 << 10,
    "sm86": 99 << 10,
    "sm87": 163 << 10,
    "sm89": 99 << 10,
    "sm90": 227 << 10,
    "sm100": 227 << 10,
    "sm103": 227 << 10,
    "sm120": 99 << 10,
    "sm121": 99 << 10,
}
"""The supported architectures, and the most shared memory that one thread block may have on each."""


def supports_fp8(gpu_arch: str) -> bool:
    return int(gpu_arch[2:]) >= 89


class LayerAttributes(Struct, frozen=True):
    """The attributes of one PagedAttention node."""

    layer: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary_dim: int
    alibi: int
    window: int
    scale: float
    rotary_gain: float
    soft_cap: float


class KernelShape(Struct, frozen=True, kw_only=True):
    """What a set of kernels is specialised for."""

    dtype: str
    block_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary_dim: int = 0
    alibi: bool = False
    windowed: bool = False
    soft_capped: bool = False


class KernelRecord(Struct, frozen=True):
    """How to launch one cubin."""

    symbol: str
    warps: int
    shared_bytes: int
    parameters: List[Tuple[str, str]]
    """Names and Triton types, in launch order."""
    constants: Dict[str, Union[bool, int]]


class KernelIndex(Struct, frozen=True):
    gpu_arch: str
    shape: KernelShape
    kernels: Dict[str, KernelRecord]
    """Each is stored as NAME.cubin. Those that touch the pool are named KERNEL.CACHE_DTYPE."""
