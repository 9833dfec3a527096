"""GPTQ, as AutoGPTQ and GPTQModel write it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..model.matrix import Scaling
from ..tensors import Array
from .packed_format import GPTQMODEL_KEYS, Config, PackedFormat, group_sizes_of, one_of
from .stored_layer import StoredLayer, bit_fields, integer_codes, signed

_ONE_IN_EACH_FIELD = {4: np.uint32(0x11111111), 8: np.uint32(0x01010101)}

# As AutoGPTQ, optimum and transformers record them.
CALIBRATION_KEYS = frozenset(
    {
        *(
            "damp_percent",
            "damp_auto_increment",
            "static_groups",
            "true_sequential",
            "act_group_aware",
            "mse",
        ),
        *("dataset", "tokenizer", "batch_size", "model_seqlen", "pad_token_id", "cache_block_outputs"),
        *("block_name_to_quantize", "module_name_preceding_first_block", "modules_in_block_to_quantize"),
        *("model_name_or_path", "model_file_base_name", "modules_to_not_convert"),
    }
)
KERNEL_KEYS = frozenset(
    {"backend", "use_cuda_fp16", "use_exllama", "disable_exllama", "exllama_config", "max_input_length"}
)


@dataclass(frozen=True)
class Gptq(PackedFormat):
    method = "gptq"
    marks = ("qweight",)
    known_keys = GPTQMODEL_KEYS | CALIBRATION_KEYS | KERNEL_KEYS | {"is_marlin_format"}

    zeros_are_one_less: bool = False

    @classmethod
    def parse(cls, config: Config) -> Gptq:
        one_of(config, "is_marlin_format", False, False)
        one_of(config, "rotation", None, None)
        one_of(config, "pack_dtype", "int32", "int32")
        version_key = "checkpoint_format" if config.get("checkpoint_format") else "format"
        version = one_of(config, version_key, "gptq", "gptq", "gptq_v2")
        group_sizes = group_sizes_of(config)
        return cls(one_of(config, "bits", None, 4, 8), group_sizes, zeros_are_one_less=version == "gptq")

    def read(self, layer: StoredLayer) -> tuple[Array, Scaling]:
        words = layer.words("qweight").T
        bits = layer.bits("qweight", words)
        scaling = layer.scaling("scales", transposed=True)
        groups = scaling.scales.shape[1]
        zero_words = layer.words("qzeros", (groups, layer.outputs * bits // 32)).view(np.uint32)
        if self.zeros_are_one_less:
            # The ones were subtracted from a whole word at once, so a zero point of 0 borrowed from the next.
            zero_words = zero_words + _ONE_IN_EACH_FIELD[bits]
        zeros = bit_fields(zero_words, bits).T
        codes = integer_codes(bit_fields(words, bits)[:, : layer.inputs], bits)
        return codes, replace(scaling, zeros=signed(zeros, bits))
