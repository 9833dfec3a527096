"""Plain FP8, with a scale for each tensor, row or block, as AutoFP8, DeepSeek, Qwen, Mistral and GPTQModel write it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..model.matrix import Scaling
from ..tensors import Array
from .packed_format import GPTQMODEL_KEYS, Config, PackedFormat, one_of, positive_sizes, with_overrides
from .stored_layer import StoredLayer

# Only GPTQModel writes these.
_DIVIDING_KEYS = ("weight_scale_semantics", "weight_scale_method")


@dataclass(frozen=True)
class Fp8(PackedFormat):
    method = "fp8"
    marks = ("weight_scale", "weight_scale_inv", "qscale_weight")
    known_keys = GPTQMODEL_KEYS | {
        *_DIVIDING_KEYS,
        *("fmt", "scale_fmt", "weight_block_size", "activation_scheme", "kv_cache_scheme", "dequantize"),
        *("ignored_layers", "modules_to_not_convert", "modules_to_convert"),
    }

    scales_divide: bool = False
    """GPTQModel's weight_scale_inv divides. Everyone else's multiplies, despite its name."""

    @classmethod
    def parse(cls, config: Config) -> Fp8:
        sections = with_overrides(config)
        for section in sections:
            for key in ("fmt", "format"):
                one_of(section, key, "e4m3", "e4m3", "float8_e4m3", "float8_e4m3fn", "fp8")
            one_of(section, "weight_scale_semantics", "inverse", "inverse")
        one_of(config, "rotation", None, None)
        blocks = [section["weight_block_size"] for section in sections if section.get("weight_block_size")]
        weights_only = cls(
            8,
            positive_sizes(*(width for _, width in blocks)),
            positive_sizes(*(height for height, _ in blocks)),
            rounds_kv_cache=bool(config.get("kv_cache_scheme")),
            is_float=True,
            scales_divide=any(config.get(key) for key in _DIVIDING_KEYS),
        )
        if weights_only.scales_divide and not config.get("activation_scheme"):
            return weights_only
        scheme = one_of(config, "activation_scheme", "dynamic", "dynamic", "static")
        return replace(weights_only, rounds_activations=True, activation_schemes=frozenset([f"fp8-{scheme}"]))

    def read(self, layer: StoredLayer) -> tuple[Array, Scaling]:
        values, scaling = layer.byte_codes(next(filter(layer.has, self.marks)))
        if self.scales_divide:
            with np.errstate(divide="ignore"):  # the reader refuses an infinite scale
                scaling = replace(scaling, scales=1 / scaling.scales)
        return values, scaling
