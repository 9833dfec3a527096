"""Finds what a checkpoint says of its quantisation, wherever its tool wrote that."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from ...runtime.errors import EngineboxError
from ..quantization.config import packed_format
from ..quantization.modelopt import ModelOpt, flattened, is_modelopt
from .files import MODELOPT_FILE, read_json

logger = logging.getLogger(__name__)

_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' old name for it
_MISTRAL_ACTIVATIONS = {"TENSOR": "static", "NO_SCALES": "dynamic", "BLOCK": "dynamic"}
# The tensors show both.
_MISTRAL_KEYS_OF_NO_EFFECT = ("qscheme_weight", "quantize_kv_a")


def take_quantization(stored: dict[str, Any], file: Path) -> dict[str, Any] | None:
    """Removed from `stored`, so that transformers has no say in which formats are valid."""
    sections = [section for section in (stored, stored.get("text_config")) if isinstance(section, dict)]
    found = [section.pop(key, None) for section in sections for key in _KEYS]
    quantization: Any = next(filter(None, found), {})
    if not isinstance(quantization, dict):
        raise EngineboxError(f"In {file}, quantization_config must be a JSON object.")
    if "qformat_weight" in quantization:
        quantization = _from_mistral(quantization, file)
    beside = file.with_name(MODELOPT_FILE)
    if is_modelopt(quantization) or (not quantization and beside.is_file()):
        quantization = _from_modelopt(quantization, file, beside)
    elif beside.is_file():
        logger.warning("%s is not used, because %s names another quant_method.", beside, file.name)
    if quantization:
        packed_format(quantization)  # refuses what is unknown
    return quantization or None


def _from_modelopt(inline: dict[str, Any], file: Path, beside: Path) -> dict[str, Any]:
    separate = flattened(read_json(beside)) if beside.is_file() else {}
    inline = {key: value for key, value in flattened(inline).items() if value is not None}
    algorithms = {str(each["quant_algo"]).upper() for each in (inline, separate) if each.get("quant_algo")}
    if len(algorithms) > 1:
        raise EngineboxError(
            f"{file} has the quant_algo {inline['quant_algo']}, but {beside.name} has {separate['quant_algo']}. "
            "Mend the one that does not belong to these weights."
        )
    merged = separate | inline
    if not algorithms and merged.get("kv_cache_quant_algo", merged.get("kv_cache_scheme")):
        return {}  # plain weights; export warns of the scales for the KV cache
    if not algorithms:
        raise EngineboxError(
            f"{beside if beside.is_file() else file} names no quant_algo. Restore the file that the checkpoint "
            "was published with."
        )
    return merged | {"quant_method": ModelOpt.method}


def _from_mistral(quantization: dict[str, Any], file: Path) -> dict[str, Any]:
    others = {key: value for key, value in quantization.items() if key not in _MISTRAL_KEYS_OF_NO_EFFECT}
    weights, activations = others.pop("qformat_weight"), others.pop("qscheme_act", None) or "TENSOR"
    if weights != "fp8_e4m3":
        raise _unsupported(file, "qformat_weight", weights)
    if str(activations) not in _MISTRAL_ACTIVATIONS:
        raise _unsupported(file, "qscheme_act", activations)
    block = [others.pop(key, None) for key in ("block_size_out", "block_size_in")]
    return others | {
        "quant_method": "fp8",
        "activation_scheme": _MISTRAL_ACTIVATIONS[activations],
        "weight_block_size": block if any(block) else None,
    }


def _unsupported(file: Path, key: str, value: object) -> EngineboxError:
    return EngineboxError(f"{file} sets {key} to {value}, which is not supported. Use another checkpoint.")
