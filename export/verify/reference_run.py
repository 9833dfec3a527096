"""Works out the reference logits that an engine is checked against when it is first loaded."""

from __future__ import annotations

import logging
import math
from pathlib import Path

import numpy as np
import onnx
import tokenizers

from ...runtime.backends.step import step_over
from ...runtime.bundle.bundle import GRAPH, TOKENIZER, experts_beside, rank_paths
from ...runtime.bundle.manifest import Manifest
from ...runtime.bundle.reference_logits import ReferenceLogits, centred, relative_error
from ...runtime.errors import EngineboxError
from .graph_evaluator import evaluate_both_ways, evaluate_three_ways

logger = logging.getLogger(__name__)

# Ordinary prose, so that activations stay in the range that a quantised checkpoint was calibrated for.
PROBE_TEXT = (
    "A lighthouse keeper wrote down the weather four times a day for thirty years. Most entries are short: "
    "wind from the west, light rain, two ships."
)
PROBE_TOKENS = 24  # more than one KV block
# Narrowest first.
_ACTIVATION_QUANTISERS = {"TRT_FP4DynamicQuantize": "fp4", "QuantizeLinear": "fp8"}
# The usual figures are 0.003 for float16 and 0.02 for bfloat16.
_HARMFUL_16_BIT_ERROR = 0.25


def compute_reference(folder: Path, manifest: Manifest) -> ReferenceLogits:
    """From the TensorRT graph and the tokenizer in `folder`."""
    token_ids = _probe_token_ids(folder / TOKENIZER, manifest)
    first, *others = rank_paths(folder, GRAPH, manifest.tensor_parallel_size)
    evaluate = evaluate_three_ways if experts_beside(first).exists() else evaluate_both_ways
    results = evaluate(first, step_over(token_ids, 0, len(token_ids)), others)
    rounded, unrounded, *rerouted = (logits[:, : manifest.vocabulary.token_count] for logits in results)
    if not np.isfinite(unrounded).all():
        raise EngineboxError(
            f"{manifest.source.name} gives NaN or infinite logits even in float32, so its weights are damaged. "
            "Download it again."
        )

    activations = _activation_type(first, manifest.dtype)
    # The first position is left out, here and in the check: many models park huge activations on it.
    error = max(map(relative_error, unrounded[1:], rounded[1:]), default=0.0)
    other_dtype = "bfloat16" if manifest.dtype == "float16" else "float16"
    if not math.isfinite(error):
        way_out = (
            "--dtype bfloat16" if manifest.dtype == "float16" else "--target cpu, which computes in float32"
        )
        logger.warning("The model overflows %s. Export it with %s.", manifest.dtype, way_out)
        error = 0.0  # an engine that keeps more in float32 may still get it right
    elif error > _HARMFUL_16_BIT_ERROR and activations == manifest.dtype:
        logger.warning(
            "Rounding to %s changes this model's logits by %.0f%%. Try --dtype %s.",
            manifest.dtype,
            100 * error,
            other_dtype,
        )
    logits = np.stack([centred(row).astype(np.float16) for row in unrounded])
    routing_errors = list(map(relative_error, unrounded, rerouted[0])) if rerouted else None
    return ReferenceLogits(token_ids, logits, activations, error, routing_errors)


def _probe_token_ids(tokenizer_file: Path, manifest: Manifest) -> list[int]:
    geometry, token_count = manifest.geometry, manifest.vocabulary.token_count
    length = min(PROBE_TOKENS, geometry.short_length or geometry.max_positions)
    encoded = tokenizers.Tokenizer.from_file(str(tokenizer_file)).encode(PROBE_TEXT).ids
    known = [token for token in encoded if token < token_count] or [0]
    return (known * length)[:length]


def _activation_type(graph: Path, dtype: str) -> str:
    operators = {node.op_type for node in onnx.load(graph, load_external_data=False).graph.node}
    return next((kind for name, kind in _ACTIVATION_QUANTISERS.items() if name in operators), dtype)
