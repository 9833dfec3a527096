"""How likely a draft model's guess is to be right, learnt from its earlier guesses."""

from __future__ import annotations

from dataclasses import dataclass

# How far a guess's chance follows the draft model's own confidence in it.
_TRUST = 0.8
_LEAST_CHANCE, _BEST_CHANCE = 0.02, 0.98


@dataclass(frozen=True)
class Odds:
    rate: float
    """The share of guesses that are right, where the guesses before them were."""
    confidence: float
    """The draft model's mean probability for those guesses."""

    def chance(self, confidence: float) -> float:
        chance = self.rate + _TRUST * (confidence - self.confidence)
        return min(max(chance, _LEAST_CHANCE), _BEST_CHANCE)


class Acceptance:
    """Its evidence fades with every step. So where drafts have stopped for lack of success, they are tried again."""

    def __init__(self, prior_weight: float, fading: float) -> None:
        self._prior_weight = prior_weight
        self._fading = fading
        self._guesses = self._right = self._confidence = 0.0

    def add(self, is_right: bool, confidence: float) -> None:
        self._guesses += 1
        self._right += is_right
        self._confidence += confidence

    def fade(self) -> None:
        self._guesses *= self._fading
        self._right *= self._fading
        self._confidence *= self._fading

    def odds(self, prior: Odds) -> Odds:
        weight = self._prior_weight
        total = self._guesses + weight
        return Odds(
            (self._right + weight * prior.rate) / total,
            (self._confidence + weight * prior.confidence) / total,
        )
