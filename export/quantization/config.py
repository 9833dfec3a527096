"""Finds the stored format that a checkpoint's quantization_config names."""

from __future__ import annotations

from ...runtime.errors import EngineboxError
from .awq import Awq
from .compressed_tensors import CompressedTensors
from .fp8 import Fp8
from .gptq import Gptq
from .packed_format import Config, PackedFormat, one_of

IGNORED_TENSORS = r".*\.(weight_shape|(input|output|[qkv])_(scale|zero_point|global_scale))"
"""A shape that is known already, and scales for activations or a KV cache that stay in 16 bits."""

_FORMATS: dict[str, type[PackedFormat]] = {kind.method: kind for kind in (Gptq, Awq, CompressedTensors, Fp8)}


def packed_format(config: Config) -> PackedFormat:
    method = one_of(config, "quant_method", None, *_FORMATS)
    try:
        return _FORMATS[method].parse(config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise EngineboxError(
            f"The {method} quantization_config is malformed ({error!r}). Download it again."
        ) from None
