"""What the graph, the plugin and the compiled kernels agree on."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

PLUGIN_NAME = "PagedAttention"
PRODUCT_PLUGIN_NAME = "PackedProduct"
ALL_REDUCE_PLUGIN_NAME = "AllReduce"
EXPERTS_PLUGIN_NAME = "Experts"
DELTA_NET_PLUGIN_NAME = "GatedDeltaNet"
PLUGIN_NAMESPACE = "enginebox"
PLUGIN_VERSION = "1"
"""As ONNX graphs name the operations. Stored graphs ask for this version, so it must stay registered."""

KERNEL_INTERFACE_VERSION = "2"
"""Raise this when stored cubins or plans no longer suit the code that launches them; they are then rebuilt."""

_KERNEL_INDEX = "index.json"
MAX_SPLITS = 64
MAX_HEAD_DIM = 512

PRODUCT_CODES = ("int4", "int8", "fp4", "fp8")
"""What a packed weight may be. Graphs store a place in this list, so only add to its end."""
PRODUCT_MULTIPLE = 16
"""Of a packed matrix's outputs, inputs and groups."""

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
    bidirectional: int = 0
    """Stored graphs may lack it."""

    @property
    def sinks_input(self) -> int:
        """Which input holds the heads' sinks, if the node has that many."""
        return 6 if self.rotary_dim or self.alibi else 5


@dataclass(frozen=True)
class AllReduceAttributes:
    """An AllReduce node has none: the ranks are those of the communicator that the backend lends it."""


@dataclass(frozen=True)
class ProductAttributes:
    """The attributes of one PackedProduct node. packed_weights.py describes the layout that follows from them."""

    code: int
    output_size: int
    input_size: int
    group_size: int
    is_bfloat16: int
    """Or float16: the type of the activations and of the scales."""

    @classmethod
    def of(cls, code: str, dtype: str, outputs: int, inputs: int, group_size: int) -> ProductAttributes:
        return cls(PRODUCT_CODES.index(code), outputs, inputs, group_size, int(dtype == "bfloat16"))

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.is_bfloat16 else "float16"

    @property
    def code_name(self) -> str:
        return PRODUCT_CODES[self.code]

    @property
    def planes(self) -> int:
        return 4 if self.code_name in ("int4", "fp4") else 2

    @property
    def plane_inputs(self) -> int:
        """A plane must lie within one group."""
        is_roomy = self.group_size % 32 == 0 or self.group_size >= self.input_size
        return 32 if is_roomy and self.code_name != "fp4" else 16

    @property
    def chunk_inputs(self) -> int:
        return self.planes * self.plane_inputs

    @property
    def chunks(self) -> int:
        return -(-self.input_size // self.chunk_inputs)

    @property
    def planes_per_scale(self) -> int:
        """How many planes in a row are sure to share a word of scales."""
        if self.code_name == "fp4" or self.group_size >= self.input_size:
            return self.planes
        return math.gcd(self.group_size // self.plane_inputs, self.planes)

    @property
    def kernel_family(self) -> str:
        """Products with the same name here run on the same kernels."""
        return f"packed_product.{self.code_name}.{self.plane_inputs}x{self.planes_per_scale}"


@dataclass(frozen=True)
class ExpertsAttributes:
    """The attributes of one Experts node. All else is in the file that expert_weights.py describes."""

    layer: int
    """Its place among the layers that have experts."""


@dataclass(frozen=True)
class DeltaNetAttributes:
    """The attributes of one GatedDeltaNet node."""

    layer: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    state_size: int
    epsilon: float

    @property
    def channels(self) -> int:
        """Of the convolution: the queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.output_size

    @property
    def input_size(self) -> int:
        """The channels, the output gates, and each head's write strength and time step."""
        return self.channels + self.output_size + 2 * self.value_heads

    @property
    def output_size(self) -> int:
        return self.value_heads * self.value_dim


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
    sinks: bool = False
    bidirectional: bool = False

    @classmethod
    def of(cls, layer: LayerAttributes, has_sinks: bool, dtype: str, block_size: int) -> KernelShape:
        sizes = layer.num_heads, layer.num_kv_heads, layer.head_dim, layer.rotary_dim
        switches = (
            bool(layer.alibi),
            layer.window > 0,
            layer.soft_cap > 0,
            has_sinks,
            bool(layer.bidirectional),
        )
        return cls(dtype, block_size, *sizes, *switches)

    def serves(self, other: KernelShape) -> bool:
        """Kernels for a window also serve layers without one."""
        return other in (self, replace(self, windowed=False))


def attention_kernel_name(name: str, shape_number: int) -> str:
    return f"{name}.{shape_number}" if shape_number else name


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
    other_shapes: tuple[KernelShape, ...] = ()
    """For a model whose layers differ. Each has attention kernels of its own."""

    def write(self, folder: Path) -> None:
        (folder / _KERNEL_INDEX).write_text(json.dumps(asdict(self), indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> KernelIndex:
        stored = json.loads((folder / _KERNEL_INDEX).read_bytes())
        kernels = {name: KernelRecord(**record) for name, record in stored["kernels"].items()}
        other_shapes = tuple(KernelShape(**shape) for shape in stored.get("other_shapes", ()))
        return cls(stored["gpu_arch"], KernelShape(**stored["shape"]), kernels, other_shapes)
