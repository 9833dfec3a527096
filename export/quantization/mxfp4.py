"""MXFP4: FP4 weights with a power of two as the scale of each 32, as gpt-oss stores its experts."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ..model.matrix import MX_GROUP_SIZE, Scaling
from ..tensors import Array
from .packed_format import Config, PackedFormat
from .stored_layer import StoredLayer, fp4_codes


@dataclass(frozen=True)
class Mxfp4(PackedFormat):
    method = "mxfp4"
    marks = ("blocks",)
    known_keys = frozenset({"quant_method", "modules_to_not_convert", "dequantize"})

    @classmethod
    def parse(cls, config: Config) -> Mxfp4:
        return cls(4, frozenset([MX_GROUP_SIZE]), is_float=True)

    def read(self, layer: StoredLayer) -> tuple[Array, Scaling]:
        shape = layer.outputs, layer.inputs // MX_GROUP_SIZE, MX_GROUP_SIZE // 2
        blocks = layer.read("blocks", shape)
        if blocks.dtype != np.uint8 or layer.inputs % MX_GROUP_SIZE:
            raise layer.misshapen("blocks", blocks)
        return fp4_codes(blocks.reshape(layer.outputs, -1)), power_of_two_scaling(layer, "scales")


def power_of_two_scaling(layer: StoredLayer, suffix: str) -> Scaling:
    """The scales of the MX formats are bytes that hold only an exponent."""
    exponents = layer.read(suffix, (layer.outputs, -(-layer.inputs // MX_GROUP_SIZE)))
    if exponents.dtype not in (np.uint8, ml_dtypes.float8_e8m0fnu):
        raise layer.misshapen(suffix, exponents)
    return Scaling(exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float32), MX_GROUP_SIZE)
