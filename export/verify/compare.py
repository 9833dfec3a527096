"""Runs a new bundle beside transformers, and fails if they differ by more than its precision explains."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ...runtime.backends import open_backend
from ...runtime.backends.step import step_over
from ...runtime.backends.tensorrt.compatibility import matching_platform
from ...runtime.bundle.bundle import GRAPH, Bundle, rank_paths
from ...runtime.errors import EngineboxError
from ...runtime.options import EngineOptions
from ...runtime.text.tokenizer import Tokenizer
from ..quantization.rounding import Quantizer
from ..tensors import Array
from .graph_evaluator import evaluate
from .perplexity import PLAIN_TEXT, check_perplexity, log_softmax

if TYPE_CHECKING:
    from .reference_model import ReferenceModel

logger = logging.getLogger(__name__)

_TEXT = (
    "A lighthouse keeper wrote down the weather four times a day for thirty years. Most entries are short: "
    "wind from the west, light rain, two ships. Read together, they show the winters growing milder.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "Am Morgen lag Nebel über dem Hafen. 灯塔的光每十秒闪一次。 In 1987 he counted 412 ships, and in 1988 only 365."
)
_MAX_TOKENS = 128
_DECODED_TOKENS = 16
# Two runs in 16 bits round at different places, so ours may stray several times as far as the reference does.
_ROUNDING_MARGIN = 5
_FLOAT32_DIVERGENCE = 1e-6
# A bundle reverses only some of the near ties between experts, but two reversals may partly cancel.
_ROUTING_MARGIN = 1.5


@dataclass(frozen=True)
class Agreement:
    top_tokens: float
    divergence: float
    """The mean KL divergence from the reference, in nats."""

    measure = "a KL divergence"

    def __str__(self) -> str:
        return f"top-token agreement {self.top_tokens:.1%}, KL divergence {self.divergence:.2e}"


@dataclass(frozen=True)
class StateAgreement:
    """For a model with no LM head."""

    divergence: float
    """The mean square of the final states' error, over that of the states."""

    measure = "a relative squared error"

    def __str__(self) -> str:
        return f"relative squared error of the final states {self.divergence:.2e}"


def compare_states(reference: Array, states: Array) -> StateAgreement:
    return StateAgreement(float(np.square(states - reference).sum() / np.square(reference).sum()))


def compare(reference: Array, logits: Array) -> Agreement:
    expected, actual = log_softmax(reference), log_softmax(logits)
    divergence = (np.exp(expected) * (expected - actual)).sum(-1).mean()
    return Agreement(float((expected.argmax(-1) == actual.argmax(-1)).mean()), float(divergence))


def verify_bundle(bundle: Bundle, reference: ReferenceModel, quantizer: Quantizer | None) -> None:
    manifest, tokenizer = bundle.manifest, Tokenizer(bundle)

    def encode(text: str, limit: int) -> list[int]:
        geometry = manifest.geometry
        known = [token for token in tokenizer.encode(text) if token < geometry.vocab_size]
        return known[: min(limit, geometry.short_length or geometry.max_positions)]

    if not manifest.pooling:
        check_perplexity(reference, encode(PLAIN_TEXT, 2 * _MAX_TOKENS))
    agree = compare_states if manifest.pooling else compare
    token_ids = encode(_TEXT, _MAX_TOKENS)
    logits = bundle_logits(bundle, token_ids)
    with reference.routing.exactly():
        expected = reference.logits(token_ids)
    agreement = agree(expected, logits)
    logger.info("Beside transformers on %d tokens: %s", len(token_ids), agreement)

    if quantizer:
        reference.quantize(quantizer)
        with reference.routing.exactly():
            expected = reference.logits(token_ids)
        agreement = agree(expected, logits)
        logger.info("Beside transformers with the same %s weights: %s", quantizer.code, agreement)
    allowed = _FLOAT32_DIVERGENCE
    if manifest.dtype != "float32":
        reference.set_dtype(manifest.dtype)
        if quantizer and quantizer.rounds_inputs:
            reference.round_inputs(quantizer.int4_group_size)
        with reference.routing.with_same_choices():
            allowed += _ROUNDING_MARGIN * agree(expected, reference.logits(token_ids)).divergence
    if agreement.divergence > allowed and reference.routing.has_routers:
        with reference.routing.with_ties_reversed():
            reversal = agree(expected, reference.logits(token_ids)).divergence
        logger.info("Near ties between experts can cause %s of %.2e", agreement.measure, reversal)
        allowed += _ROUTING_MARGIN * reversal
    if not agreement.divergence <= allowed:  # also when it is NaN
        way_out = (
            "Try --dtype bfloat16, in case the model overflows float16, or"
            if manifest.dtype == "float16"
            else "Please"
        )
        raise EngineboxError(
            f"Verification failed: {agreement}, where {manifest.dtype} explains up to {allowed:.2e}. No bundle "
            f"was written. {way_out} report it."
        )
    logger.info("Verified: %s explains %s of up to %.2e", manifest.dtype, agreement.measure, allowed)


def bundle_logits(bundle: Bundle, token_ids: list[int]) -> Array:
    """The logits after every token. The last few come from decode steps."""
    length = len(token_ids)
    if bundle.manifest.target != "cpu" and not _engine_runs_here(bundle):
        logger.warning(
            "The engine itself was not run: it cannot run here. Its ONNX graph is evaluated instead."
        )
        first, *others = rank_paths(bundle.path, GRAPH, bundle.manifest.tensor_parallel_size)
        return evaluate(first, step_over(token_ids, 0, length), others)

    options = EngineOptions(
        max_model_len=length,
        max_num_seqs=length,
        kv_cache_tokens=length,
        enforce_eager=True,
        skip_engine_check=True,  # this is the stricter check
    )
    decoded = 0 if bundle.manifest.geometry.whole_inputs else _DECODED_TOKENS
    ends = range(max(1, length - decoded), length + 1)
    rows = []
    backend = open_backend(bundle, options)
    try:
        for start, end in zip([0, *ends], ends, strict=False):
            logits = backend.run(step_over(token_ids, start, end))
            rows += [logits.row(index).copy() for index in range(end - start)]
    finally:
        backend.close()
    return np.stack(rows)


def _engine_runs_here(bundle: Bundle) -> bool:
    try:
        matching_platform(bundle)
    except EngineboxError:
        return False
    return True
