"""Finds the stored format that a checkpoint's quantization_config names."""

from __future__ import annotations

import logging

from ...runtime.errors import EngineboxError
from .awq import Awq
from .compressed_tensors import CompressedTensors
from .fp8 import Fp8
from .gptq import Gptq
from .modelopt import ModelOpt
from .mxfp4 import Mxfp4
from .packed_format import Config, PackedFormat, one_of

logger = logging.getLogger(__name__)

KV_CACHE_SCALES = (
    r".*\.((q|k|v|kv|prob)_(scale|zero_point|global_scale)|(q|k|v|kv)_fake_quantizer\.qscale_act"
    r"|k_proj\.k_bias|v_proj\.v_bias)"
)
"""Our caches do not use a checkpoint's scales, nor the offsets that ModelOpt may add to them."""
IGNORED_TENSORS = (
    r".*[._](weight_shape|(input|output|activation|act)_(scale|scale_ub|zero_point|global_scale)|qscale_act)"
)
"""A shape that is known already, and scales for activations that stay in 16 bits."""

_FORMATS: dict[str, type[PackedFormat]] = {
    kind.method: kind for kind in (Gptq, Awq, CompressedTensors, Fp8, Mxfp4, ModelOpt)
}


def packed_format(config: Config) -> PackedFormat:
    method = one_of(config, "quant_method", None, *_FORMATS)
    try:
        return _FORMATS[method].parse(config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise EngineboxError(
            f"The {method} quantization_config is malformed ({error!r}). Restore the config that the "
            "checkpoint was published with, or use another checkpoint."
        ) from None


def warn_of_unknown_keys(packing: PackedFormat, config: Config) -> None:
    if unknown := packing.unknown_keys(config):
        logger.warning(
            "The quantization_config sets %s, which enginebox does not know and ignores. If that changes how "
            "weights are stored, the model will be wrong: check it with `enginebox export --verify`.",
            ", ".join(unknown),
        )
