"""AWQ, in the layout that AutoAWQ calls GEMM."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..model.matrix import Scaling
from ..tensors import Array
from .packed_format import Config, PackedFormat, one_of, positive_sizes
from .stored_layer import StoredLayer, bit_fields, integer_codes, signed

# AWQ's words hold their eight columns in the order 0, 2, 4, 6, 1, 3, 5, 7. This undoes it.
_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


@dataclass(frozen=True)
class Awq(PackedFormat):
    method = "awq"
    marks = ("qweight",)

    @classmethod
    def parse(cls, config: Config) -> Awq:
        for key in ("version", "format"):
            one_of(config, key, "gemm", "gemm")
        one_of(config, "zero_point", True, True)
        return cls(one_of(config, "bits", 4, 4), positive_sizes(config.get("group_size", 128)))

    def read(self, layer: StoredLayer) -> tuple[Array, Scaling]:
        def columns(suffix: str, rows: int) -> Array:
            nibbles = bit_fields(layer.words(suffix, (rows, layer.outputs // 8)), 4)
            return nibbles.reshape(rows, -1, 8)[:, :, _NIBBLE_OF_COLUMN].reshape(rows, -1).T

        scaling = layer.scaling("scales", transposed=True)
        zeros = signed(columns("qzeros", scaling.scales.shape[1]), 4)
        return integer_codes(columns("qweight", layer.inputs), 4), replace(scaling, zeros=zeros)
