"""MXFP4: FP4 weights with a power of two as the scale of each 32, as gpt-oss stores its experts."""

from __future__ import annotations

from dataclasses import dataclass

from ..model.matrix import MX_GROUP_SIZE, Scaling
from ..tensors import Array
from .packed_format import Config, PackedFormat
from .stored_layer import StoredLayer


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
        return layer.mxfp4("blocks", "scales", shape)

    def storage_of(self, name: str) -> tuple[str, int | None] | None:
        return super().storage_of(name) if ".experts." in name else None
