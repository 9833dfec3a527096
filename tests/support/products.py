"""Runs the packed product's kernels as the plugin does, beside the same product in float64.

benchmarks/gpu_products.py uses this too, on machines that have only NumPy, torch, Triton and cuda-bindings.
"""

from dataclasses import dataclass

import numpy as np
import torch

from enginebox.trt_plugins.interface import ProductAttributes
from enginebox.trt_plugins.packed_products import Operands, PackedProducts
from enginebox.trt_plugins.packed_weights import pack_weights
from enginebox.trt_plugins.product_compiler import compile_products

from .kernels import TORCH_TYPES, download, stored_cubins, upload

_FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Of the type's rounding, which a scale, a weight and the result each meet once.
_TOLERANCES = {"float16": 4 * 2.0**-11, "bfloat16": 4 * 2.0**-8}
_GUARD_ROWS = 1


@dataclass(frozen=True)
class Format:
    code: str
    group_size: int | None
    """None is one scale to a row."""
    dtype: str

    def product(self, outputs, inputs):
        return ProductAttributes.of(self.code, self.dtype, outputs, inputs, self.group_size or inputs)


# Between them: each code in both types, and each way in which planes share scales.
FORMATS = {
    "int4-128": Format("int4", 128, "float16"),
    "int4-48": Format("int4", 48, "bfloat16"),
    "int8-32": Format("int8", 32, "bfloat16"),
    "int8-by-row": Format("int8", None, "float16"),
    "fp8-128": Format("fp8", 128, "bfloat16"),
    "fp8-by-row": Format("fp8", None, "float16"),
    "nvfp4-bfloat16": Format("fp4", 16, "bfloat16"),
    "nvfp4-float16": Format("fp4", 16, "float16"),
}


def load_products(device, format, gpu_arch, folder, tile_rows=()):
    kernels = compile_products([format.product(1024, 1024)], gpu_arch, tile_rows)
    return PackedProducts(device, stored_cubins(device, kernels, format.dtype, gpu_arch, folder))


def _fp8_values(bits):
    return torch.from_numpy(bits).view(torch.float8_e4m3fn).double().numpy()


def random_matrix(format, outputs, inputs, seed=0):
    """A packed matrix in which every code occurs, subnormal ones too, and the weights that it stands for."""
    random = np.random.default_rng(seed)
    product = format.product(outputs, inputs)
    group_of = np.arange(inputs) // product.group_size
    shape = outputs, group_of[-1] + 1
    codes = random.integers(0, 16 if "4" in format.code else 256, (outputs, inputs), np.uint8)
    scales = (random.uniform(1e-5, 2e-4, shape) * random.choice([-1, 1], shape)).astype(np.float32)
    factors, zeros, global_scale = scales, None, 1.0
    if format.code == "fp4":
        scales, global_scale = random.integers(0, 0x7F, shape, np.uint8), 1 / 7000
        values, factors = _FP4_VALUES[codes], _fp8_values(scales) * global_scale
    elif format.code == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
        values = _fp8_values(codes)
    else:
        half = 8 if format.code == "int4" else 128
        zeros = random.integers(-half, half, shape, np.int8)
        values = (codes.astype(np.int16) ^ half) - half - zeros[:, group_of]
    packed = pack_weights(product, codes, scales, zeros, global_scale)
    return packed, values * factors[:, group_of].astype(np.float64)


def check_product(device, products, format, rows, outputs, inputs):
    """Directly and from a graph, which must agree to the bit."""
    dtype = TORCH_TYPES[format.dtype]
    packed, weights = random_matrix(format, outputs, inputs)
    x = torch.randn(rows, inputs, generator=torch.Generator().manual_seed(rows)).to(dtype)
    # The first row picks one weight out, so that an error in a small weight cannot hide in a sum.
    x[0] = 0
    x[0, inputs - 3] = 1024
    unwritten = torch.full((rows + _GUARD_ROWS, outputs), torch.nan, dtype=dtype)
    operands = Operands(*(upload(device, each) for each in (x, *packed, unwritten)), rows)

    def enqueue():
        products.enqueue(format.product(outputs, inputs), operands, device.stream)

    enqueue()
    result = download(device, operands.output, unwritten.shape, dtype)
    assert result[rows:].isnan().all(), "it wrote past its output"
    x = x.double().numpy()
    expected = x @ weights.T
    magnitudes = np.sqrt(x**2 @ weights.T**2) + np.abs(expected)
    errors = np.abs(result[:rows].double().numpy() - expected)
    assert (errors <= _TOLERANCES[format.dtype] * magnitudes + 2.0**-24).all(), (errors / magnitudes).max()

    upload(device, unwritten, operands.output)
    device.replay(device.capture(enqueue))
    assert torch.equal(download(device, operands.output, (rows, outputs), dtype), result[:rows])
