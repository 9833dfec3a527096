"""Checks that a model can read plain English.

The comparison with transformers cannot see a mistake in unpacking quantised weights, since both sides get the
same unpacked values. This check needs no second opinion on the weights.
"""

from __future__ import annotations

import logging
import math
from typing import TYPE_CHECKING

import numpy as np

from ...runtime.errors import EngineboxError
from ..tensors import Array

if TYPE_CHECKING:
    from .reference_model import ReferenceModel

logger = logging.getLogger(__name__)

_PARAGRAPH = (
    "There was once a small town by the sea. Every morning the people went down to the water to look at the "
    "boats, and every evening they came home to eat with their families. One day a little girl asked her "
    "mother why the sky was blue. Her mother did not know, so they went to the library to find out."
)
# Twice, because even a model that is poor at English, or that expects a chat, can copy.
PLAIN_TEXT = f"{_PARAGRAPH}\n\n{_PARAGRAPH}"

# As a share of the loss of guessing evenly among all tokens. docs/checkpoints.md has the measurements.
_ALLOWED_LOSS = 0.6
# Independent random embeddings score 1.
_TRAINED_LIKENESS = 2


def check_perplexity(reference: ReferenceModel, token_ids: list[int]) -> None:
    logits = reference.logits(token_ids)[:-1]
    loss = -log_softmax(logits)[np.arange(len(logits)), token_ids[1:]].mean()
    allowed_loss = _ALLOWED_LOSS * math.log(logits.shape[1])
    with np.errstate(over="ignore"):
        finding = (
            f"perplexity on a plain English paragraph is {np.exp(loss):.3g}, where a working model stays under "
            f"{math.exp(allowed_loss):.0f}"
        )
    if loss <= allowed_loss:
        logger.info("The %s", finding)
    elif _likeness(reference.embeddings(sorted(set(token_ids)))) < _TRAINED_LIKENESS:
        consequence = (
            " So nothing checks how its weights were unpacked." if reference.is_unpacked_by_us else ""
        )
        logger.warning(
            "The model looks untrained: its embeddings are random, and its %s.%s", finding, consequence
        )
    elif reference.is_unpacked_by_us:
        raise EngineboxError(
            f"Verification failed: the {finding}. The quantised weights are damaged or stored in a way that "
            "enginebox misreads, or the tokenizer is another model's. No bundle was written. Use another "
            "checkpoint, or the unquantised one with --quantize. If this one works elsewhere, please report it."
        )
    else:
        logger.warning(
            "The %s. transformers gives the same, so check the weights and the tokenizer.", finding
        )


def log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _likeness(embeddings: Array) -> float:
    """The mean squared cosine between rows, times their length. Training draws common words together."""
    rows = embeddings[embeddings.any(axis=1)].astype(np.float64)
    if len(rows) < 2:
        return 0.0
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    cosines = (rows @ rows.T)[np.triu_indices(len(rows), 1)]
    return float(np.mean(cosines**2) * rows.shape[1])
