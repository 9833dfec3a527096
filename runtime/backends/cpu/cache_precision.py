"""Finds out whether the int16 KV cache is fine enough for a model.

It rounds each key and query relative to its own length. Most models hardly notice, but in some, such as Pythia,
a few elements are thousands of times the rest, and the rounding then changes which tokens attention picks.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Callable

import numpy as np

from ...bundle.bundle import GRAPH, WEIGHTS, Bundle
from ...bundle.disk_cache import recall, remember
from ...bundle.manifest import Manifest
from ...bundle.reference_logits import relative_error
from ...sampling.host_draws import log_total
from ..step import Step, step_over

if TYPE_CHECKING:
    from numpy.typing import NDArray

logger = logging.getLogger(__name__)

TRIAL_TOKENS = 32
# How far the logprob of a likely token may move. SmolLM2's move by 0.001, and pythia-70m's by 0.06.
_TOLERANCE = 0.01
# `--quantize int4` rounds the inputs of its products to 8 bits, which turns any change at all into about 0.1.
_INT4_TOLERANCE = 0.3


def safe_cache_dtype(bundle: Bundle, run: Callable[[Step, str], NDArray[np.float32]]) -> str:
    """`run` gives a step's logits with a fresh cache of the type named. The answer is remembered for the bundle."""
    manifest = bundle.manifest
    name = f"kv-cache-dtypes/{bundle.record(GRAPH).sha256[:32]}{bundle.record(WEIGHTS).sha256[:32]}"
    dtype = recall(name).decode(errors="replace")
    if dtype not in ("int16", "float32"):
        tolerance = _INT4_TOLERANCE if manifest.quantization == "int4" else _TOLERANCE
        dtype = "int16" if _rounding_error(manifest, run) <= tolerance else "float32"
        remember(name, dtype.encode())
    if dtype == "float32":
        logger.info(
            "This model is sensitive to rounding in attention, so its KV cache is float32, not int16."
        )
    return dtype


def _rounding_error(manifest: Manifest, run: Callable[[Step, str], NDArray[np.float32]]) -> float:
    """The root mean square of the change in a drawn token's logprob or, with no LM head, in the final states."""
    length = min(TRIAL_TOKENS, manifest.geometry.max_positions)
    # Low ids are the common tokens. Outliers come from the weights, so any text shows them.
    common = max(manifest.vocabulary.token_count // 8, 1)
    step = step_over([index * 7919 % common for index in range(length)], 0, length)
    results = [run(step, dtype) for dtype in ("float32", "int16")]
    if manifest.pooling:
        return max(map(relative_error, *results))
    exact, rounded = (np.stack([row - np.float32(log_total(row)) for row in rows]) for rows in results)
    squares = (np.exp(exact) * (rounded - exact) ** 2).sum(-1)
    # Any rounding at all sends a few tokens to other experts, so those tokens say nothing about the cache.
    return float(np.sqrt(np.median(squares) if manifest.geometry.num_experts else squares.mean()))
