"""GPTQ, as AutoGPTQ and GPTQModel write it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..model.matrix import Scaling
from ..tensors import Array
from .packed_format import Config, PackedFormat, one_of, positive_sizes
from .stored_layer import StoredLayer, bit_fields, integer_codes, signed


@dataclass(frozen=True)
class Gptq(PackedFormat):
    method = "gptq"
    marks = ("qweight",)

    zeros_are_one_less: bool = False

    @classmethod
    def parse(cls, config: Config) -> Gptq:
        one_of(config, "is_marlin_format", False, False)
        one_of(config, "rotation", None, None)
        version = one_of(
            config,
            "checkpoint_format" if "checkpoint_format" in config else "format",
            "gptq",
            "gptq",
            "gptq_v2",
        )
        overrides = (config.get("dynamic") or {}).values()
        group_sizes = positive_sizes(
            config.get("group_size", 128), *(override.get("group_size") for override in overrides)
        )
        return cls(one_of(config, "bits", None, 4, 8), group_sizes, zeros_are_one_less=version == "gptq")

    def read(self, layer: StoredLayer) -> tuple[Array, Scaling]:
        words = layer.words("qweight").T
        bits = layer.bits("qweight", words)
        scaling = layer.scaling("scales", transposed=True)
        groups = scaling.scales.shape[1]
        zeros = bit_fields(layer.words("qzeros", (groups, layer.outputs * bits // 32)), bits).T
        if self.zeros_are_one_less:
            zeros = (zeros + 1) & (2**bits - 1)
        codes = integer_codes(bit_fields(words, bits)[:, : layer.inputs], bits)
        return codes, replace(scaling, zeros=signed(zeros, bits))
