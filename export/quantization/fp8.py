"""Plain FP8, with a scale for each tensor, row or block."""

from __future__ import annotations

from dataclasses import dataclass

from ..model.matrix import Scaling
from ..tensors import Array
from .packed_format import Config, PackedFormat, positive_sizes
from .stored_layer import StoredLayer


@dataclass(frozen=True)
class Fp8(PackedFormat):
    method = "fp8"
    marks = ("weight_scale", "weight_scale_inv")

    @classmethod
    def parse(cls, config: Config) -> Fp8:
        height, width = config.get("weight_block_size") or (None, None)
        scheme = "fp8-dynamic" if config.get("activation_scheme", "dynamic") == "dynamic" else "fp8-static"
        return cls(
            8,
            positive_sizes(width),
            positive_sizes(height),
            rounds_activations=True,
            rounds_kv_cache=bool(config.get("kv_cache_scheme")),
            is_float=True,
            activation_schemes=frozenset([scheme]),
        )

    def read(self, layer: StoredLayer) -> tuple[Array, Scaling]:
        return layer.byte_codes()
