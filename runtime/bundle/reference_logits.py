"""The logits that a bundle's engine should give for a short probe text, and how a result is compared with them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Some models put unused tokens a thousand below the rest, which would hide any difference among the others.
_DEPTH_BELOW_MEDIAN = 30
# Reversing some near ties can move a row somewhat further than reversing them all.
_ROUTING_MARGIN = 1.5


@dataclass(frozen=True)
class ReferenceLogits:
    token_ids: list[int]
    logits: NDArray[np.float16]
    """[tokens, the tokenizer's ids]: the logits after each token, centred."""
    activations: str
    """The narrowest type in which the graph multiplies: float16, bfloat16, fp8 or fp4."""
    rounding_error: float
    """The largest `relative_error` that rounding alone caused in this model at export."""
    routing_errors: list[float] | None = None
    """For a model with experts: how far each row moves when every near tie in the routing goes the other way."""

    @classmethod
    def load(cls, file: Path) -> ReferenceLogits:
        with np.load(file) as stored:
            return cls(
                stored["token_ids"].tolist(),
                stored["logits"],
                str(stored["activations"]),
                float(stored["rounding_error"]),
                stored["routing_errors"].tolist() if "routing_errors" in stored else None,
            )

    def save(self, file: Path) -> None:
        optional: dict[str, Any] = {"routing_errors": self.routing_errors} if self.routing_errors else {}
        np.savez(
            file,
            token_ids=np.array(self.token_ids, np.int32),
            logits=self.logits,
            activations=self.activations,
            rounding_error=self.rounding_error,
            **optional,
        )

    def error_of(self, position: int, row: NDArray[Any]) -> float:
        """The row's `relative_error`, less what another choice of experts at a near tie explains."""
        error = relative_error(self.logits[position], row)
        explained = _ROUTING_MARGIN * self.routing_errors[position] if self.routing_errors else 0.0
        return math.sqrt(error**2 - explained**2) if error > explained else 0.0

    def with_ties_anywhere(self) -> ReferenceLogits:
        """For an fp8 KV cache, whose rounding can also reverse choices that were not near ties at export."""
        errors = self.routing_errors
        return replace(self, routing_errors=[max(errors)] * len(errors)) if errors else self


def centred(row: NDArray[Any]) -> NDArray[np.float32]:
    """Without what makes no difference to the probabilities."""
    with np.errstate(invalid="ignore", over="ignore"):
        values = row.astype(np.float32)
        values = np.maximum(values - np.median(values), -_DEPTH_BELOW_MEDIAN)
        return values - values.mean()


def relative_error(expected: NDArray[Any], actual: NDArray[Any]) -> float:
    """The root mean square of two rows' difference, over the first one's standard deviation.

    It is 0 for equal rows and about 1 or more for unrelated ones, however flat or peaked they are.
    """
    if not np.isfinite(actual).all():
        return float("inf")
    wanted = centred(expected).astype(np.float64)
    spread = max(float(np.linalg.norm(wanted)), 1e-6)
    return float(np.linalg.norm(centred(actual) - wanted)) / spread
