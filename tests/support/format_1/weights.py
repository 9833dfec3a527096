"""The weights of a transformers model's linear layers, plain or quantised."""

import dataclasses

import ml_dtypes
import numpy as np
import torch


@dataclasses.dataclass
class Weight:
    """weight = (code - zero) * scale * global_scale, with a scale and a zero point for each group of columns."""

    values: np.ndarray  # [outputs, inputs]: floats, or codes
    code: str = "none"
    scales: np.ndarray | None = None  # [outputs, groups]
    zeros: np.ndarray | None = None
    global_scale: float = 1.0
    input_order: np.ndarray | None = None  # column k of the codes belongs to input `input_order[k]`
    bias: np.ndarray | None = None

    @property
    def group_size(self):
        return self.values.shape[1] // self.scales.shape[1]

    def dequantised(self):
        def by_column(by_group):
            return by_group.repeat(self.group_size, axis=1)

        zeros = 0 if self.zeros is None else by_column(self.zeros)
        columns = (self.values.astype(np.float32) - zeros) * by_column(self.scales) * self.global_scale
        return columns if self.input_order is None else columns[:, np.argsort(self.input_order)]


def array_of(parameter):
    return None if parameter is None else parameter.detach().numpy()


def plain(*modules):
    """The modules' outputs side by side, as one layer."""
    biases = [array_of(getattr(module, "bias", None)) for module in modules]
    bias = None if biases[0] is None else np.concatenate(biases)
    return Weight(np.concatenate([array_of(module.weight) for module in modules]), bias=bias)


def quantised(encoding, random, *modules):
    """Draws random codes for the modules, and gives the modules the weights that those stand for."""
    original = plain(*modules)
    weight = dataclasses.replace(ENCODINGS[encoding](random, *original.values.shape), bias=original.bias)
    parts = torch.from_numpy(weight.dequantised()).split([len(module.weight) for module in modules])
    for module, part in zip(modules, parts, strict=True):
        module.weight.data = part
    return weight


def _scales(random, shape, largest, dtype=np.float16):
    return random.uniform(largest / 2, largest, shape).astype(dtype).astype(np.float32)


def _fp8_by_row(random, outputs, inputs):
    codes = random.normal(0, 64, (outputs, inputs)).clip(-448, 448)
    codes[:, :3] = 448, -(2.0**-9), 2.0**-7  # the largest code, and subnormal ones
    return Weight(codes.astype(ml_dtypes.float8_e4m3fn), "fp8", _scales(random, (outputs, 1), 0.0015))


def _fp8_by_block(random, outputs, inputs):
    scales = _scales(random, (outputs // 32, inputs // 64), 0.0015, np.float32).repeat(32, axis=0)
    return dataclasses.replace(_fp8_by_row(random, outputs, inputs), scales=scales)


def _nvfp4(random, outputs, inputs):
    codes = random.integers(0, 16, (outputs, inputs), np.uint8).view(ml_dtypes.float4_e2m1fn)
    scales = _scales(random, (outputs, inputs // 16), 256, ml_dtypes.float8_e4m3fn)
    return Weight(codes, "fp4", scales, global_scale=2.0**-13)


def _int8_by_row(random, outputs, inputs):
    codes = random.integers(-128, 128, (outputs, inputs), np.int8)
    return Weight(codes, "int8", _scales(random, (outputs, 1), 0.0015))


def _int4_act_order(random, outputs, inputs):
    codes = random.integers(-8, 8, (outputs, inputs)).astype(ml_dtypes.int4)
    groups = (outputs, inputs // 64)
    zeros = random.integers(-2, 2, groups, np.int8)
    order = np.argsort(random.permutation(inputs) // 64, kind="stable").astype(np.int32)
    return Weight(codes, "int4", _scales(random, groups, 0.02), zeros, input_order=order)


ENCODINGS = {
    "fp8-by-row": _fp8_by_row,
    "fp8-by-block": _fp8_by_block,
    "nvfp4": _nvfp4,
    "int8-by-row": _int8_by_row,
    "int4-act-order": _int4_act_order,
}
