"""Rotary frequencies from a config's `rope_parameters`."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...runtime.errors import EngineboxError
from ..tensors import Array
from .spec import Rotary

logger = logging.getLogger(__name__)

Parameters = Mapping[str, Any]

_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor"),
    *("factor", "original_max_position_embeddings", "attention_factor"),
    *("low_freq_factor", "high_freq_factor"),
    *("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "attn_factor"),
    *("short_factor", "long_factor"),
    "finetuned",  # a note that YaRN's authors left, which nothing reads
}
_NEUTRAL_VALUES = {"extrapolation_factor": 1, "apply_yarn_scaling": True}


def rotary_from(parameters: Parameters, head_dim: int, max_positions: int) -> Rotary:
    kind = parameters.get("rope_type", "default")
    if kind not in _SCALINGS:
        raise EngineboxError(
            f"the rotary scaling type '{kind}' is not supported. These are: {', '.join(_SCALINGS)}."
        )
    unknown = sorted(
        key
        for key, value in parameters.items()
        if key not in _KEYS and value not in (None, _NEUTRAL_VALUES.get(key))
    )
    if unknown:
        raise EngineboxError(
            f"the rotary setting {', '.join(unknown)} is not supported, and could change the output. "
            "Use a checkpoint without it."
        )
    dim = head_dim if kind == "proportional" else int(head_dim * parameters.get("partial_rotary_factor", 1.0))
    # float32 from the start, as the model was trained: at position 100,000 the last bit shows.
    exponents = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
    periods = (float(parameters["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
    return _SCALINGS[kind](1 / periods, parameters, max_positions)


def scaled_positions(parameters: Parameters, max_positions: int) -> int:
    """Linear and YaRN scaling are often added to a config whose max_position_embeddings is left as it was."""
    kind = parameters.get("rope_type")
    if kind not in ("linear", "yarn"):
        return max_positions
    trained = parameters["original_max_position_embeddings"] if kind == "yarn" else max_positions
    return max(max_positions, int(trained * (parameters.get("factor") or 1)))


def _floats(values: Array) -> tuple[float, ...]:
    return tuple(values.astype(np.float32).tolist())


def _unscaled(frequencies: Array, parameters: Parameters, max_positions: int) -> Rotary:
    return Rotary(_floats(frequencies))


def _linear(frequencies: Array, parameters: Parameters, max_positions: int) -> Rotary:
    return Rotary(_floats(frequencies / parameters["factor"]))


def _proportional(frequencies: Array, parameters: Parameters, max_positions: int) -> Rotary:
    """The frequencies and pairs are those of a whole head, but only the fastest pairs turn."""
    turning = int(len(frequencies) * parameters.get("partial_rotary_factor", 1.0))
    slowed = frequencies / parameters.get("factor", 1.0)
    return Rotary(_floats(np.where(np.arange(len(frequencies)) < turning, slowed, 0)))


def _blend(frequencies: Array, factor: float, slowed: Array) -> tuple[float, ...]:
    """Slow each frequency by `factor`, to a degree from 0 to 1."""
    slowed = np.clip(slowed, 0, 1)
    return _floats(frequencies / factor * slowed + frequencies * (1 - slowed))


def _llama3(frequencies: Array, parameters: Parameters, max_positions: int) -> Rotary:
    turns = frequencies * parameters["original_max_position_embeddings"] / (2 * math.pi)
    few, many = parameters["low_freq_factor"], parameters["high_freq_factor"]
    slowed = (many - turns) / (many - few) if many != few else (turns < few).astype(np.float32)
    return Rotary(_blend(frequencies, parameters["factor"], slowed))


def _yarn(frequencies: Array, parameters: Parameters, max_positions: int) -> Rotary:
    trained = parameters["original_max_position_embeddings"]
    factor = parameters.get("factor") or max_positions / trained
    count = len(frequencies)

    def index_making(turns: float) -> float:
        return count * math.log(trained / (turns * 2 * math.pi)) / math.log(parameters["rope_theta"])

    first = index_making(parameters.get("beta_fast") or 32)
    last = index_making(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    slowed = (np.arange(count, dtype=np.float32) - first) / (last - first or 0.001)
    return Rotary(_blend(frequencies, factor, slowed), _yarn_gain(parameters, factor))


def _yarn_gain(parameters: Parameters, factor: float) -> float:
    """What the rotated queries and keys are multiplied by."""
    if parameters.get("attention_factor") is not None:
        return parameters["attention_factor"]

    def gain_for(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    gain = gain_for(1)
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        gain = gain_for(parameters["mscale"]) / gain_for(parameters["mscale_all_dim"])
    if parameters.get("attn_factor") not in (None, 1):
        _warn_of_attn_factor(gain * parameters["attn_factor"])
    return gain


@functools.cache  # an export reads its config several times
def _warn_of_attn_factor(gain: float) -> None:
    logger.warning(
        "The config sets YaRN's attn_factor, which transformers ignores, and so does enginebox. vLLM applies it. "
        'For what vLLM gives, add "attention_factor": %.6g beside it in config.json.',
        gain,
    )


def _longrope(frequencies: Array, parameters: Parameters, max_positions: int) -> Rotary:
    trained = parameters["original_max_position_embeddings"]
    factor = parameters.get("factor") or max_positions / trained
    gain = parameters.get("attention_factor")
    if gain is None:
        gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
    short, long = (frequencies / np.float32(parameters[key]) for key in ("short_factor", "long_factor"))
    return Rotary(_floats(short), gain, _floats(long), trained)


_SCALINGS: dict[str, Callable[[Array, Parameters, int], Rotary]] = {
    "default": _unscaled,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
