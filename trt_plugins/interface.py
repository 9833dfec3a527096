"""What the graph, the plugin and the compiled kernels agree on."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

PLUGIN_NAME = "PagedAttention"
PLUGIN_NAMESPACE = "enginebox"
PLUGIN_VERSION = "1"
"""As ONNX graphs name the operation. Stored graphs ask for this one, so it must stay registered."""

KERNEL_INTERFACE_VERSION = "2"
"""Raise this when stored cubins or plans no longer suit the code that launches them; they are then rebuilt."""

_KERNEL_INDEX = "index.json"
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


def supports_fp4(gpu_arch: str) -> bool:
    return int(gpu_arch[2:]) >= 100


@dataclass(frozen=True)
class LayerAttributes:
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


@dataclass(frozen=True)
class KernelShape:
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


@dataclass(frozen=True)
class KernelRecord:
    """How to launch one cubin."""

    symbol: str
    warps: int
    shared_bytes: int
    parameters: dict[str, str]
    """Names and Triton types, in launch order."""
    constants: dict[str, int]


@dataclass(frozen=True)
class KernelIndex:
    gpu_arch: str
    shape: KernelShape
    kernels: dict[str, KernelRecord]
    """Each is stored as NAME.cubin. Those that touch the pool are named KERNEL.CACHE_DTYPE."""

    def write(self, folder: Path) -> None:
        (folder / _KERNEL_INDEX).write_text(json.dumps(asdict(self), indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> KernelIndex:
        stored = json.loads((folder / _KERNEL_INDEX).read_bytes())
        kernels = {name: KernelRecord(**record) for name, record in stored["kernels"].items()}
        return cls(stored["gpu_arch"], KernelShape(**stored["shape"]), kernels)
