"""AWQ, in the layout that AutoAWQ calls GEMM."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...runtime.errors import EngineboxError
from ..model.matrix import Scaling
from ..tensors import Array
from .gptq import CALIBRATION_KEYS, KERNEL_KEYS
from .packed_format import GPTQMODEL_KEYS, Config, PackedFormat, group_sizes_of, one_of
from .stored_layer import StoredLayer, bit_fields, integer_codes, signed

# AWQ's words hold their eight columns in the order 0, 2, 4, 6, 1, 3, 5, 7. This undoes it.
_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]
_FUSING_KEYS = frozenset({"do_fuse", "fuse_max_seq_len", "modules_to_fuse"})

SCALED_ACTIVATIONS = ("act", "gelu_impl")
"""Where an MLP has no gate, AWQ cannot fold its scales into the layer before. The activation module, which has
one of these names, then holds them as `scales`, and divides its output by them."""


@dataclass(frozen=True)
class Awq(PackedFormat):
    method = "awq"
    marks = ("qweight",)
    known_keys = GPTQMODEL_KEYS | CALIBRATION_KEYS | KERNEL_KEYS | _FUSING_KEYS | {"version", "zero_point"}

    @classmethod
    def parse(cls, config: Config) -> Awq:
        for key in ("version", "format", "checkpoint_format"):
            one_of(config, key, "gemm", "gemm")
        one_of(config, "rotation", None, None)
        if config.get("backend") == "llm-awq":
            raise EngineboxError(
                "The quantization_config has the backend llm-awq, which packs its weights in another layout. "
                "Use a checkpoint from AutoAWQ or GPTQModel, or an unquantised one with --quantize."
            )
        # zero_point does not matter: a symmetric checkpoint stores its zero points too.
        group_sizes = group_sizes_of(config)
        return cls(one_of(config, "bits", 4, 4), group_sizes)

    def read(self, layer: StoredLayer) -> tuple[Array, Scaling]:
        def columns(suffix: str, rows: int) -> Array:
            nibbles = bit_fields(layer.words(suffix, (rows, layer.outputs // 8)), 4)
            return nibbles.reshape(rows, -1, 8)[:, :, _NIBBLE_OF_COLUMN].reshape(rows, -1).T

        scaling = layer.scaling("scales", transposed=True)
        zeros = signed(columns("qzeros", scaling.scales.shape[1]), 4)
        return integer_codes(columns("qweight", layer.inputs), 4), replace(scaling, zeros=zeros)
