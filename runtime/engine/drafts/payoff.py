"""Which guesses are worth their time. The aim is the most tokens a second for the whole batch.

A guess adds a token with the chance that it and those before it are right. It costs a row in a step of the draft
model, and a row in the model's own. Rows are nearly free in a small step, and cost as much as a token in a large one.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from .step_times import StepTimes

# The forecasts are rough, so drafting must promise this much.
_LEAST_SPEED_UP = 1.05


@dataclass
class Payoff:
    model: StepTimes
    draft_model: StepTimes
    streams: int
    """The sequences to which the step gives a token anyway."""
    step_tokens: int
    """Those, the prompts' tokens, and the guesses that have been taken in so far."""
    tokens_per_second: float = 0.0
    """What the best plan reaches, and so what a second is worth."""

    def plan(self, rates: Sequence[float], longest: int) -> int:
        """How many sequences to draft for, given their acceptance rates from the highest down."""
        # Prompts take their time whatever is decided here, so it is left out.
        plain_seconds = self.model.seconds(self.streams)
        best, best_count = _LEAST_SPEED_UP * self.streams / plain_seconds, 0
        for count in _some_counts(len(rates)):
            rate = sum(rates[:count]) / count
            tokens = float(self.streams)
            for length in range(1, longest + 1):
                tokens += count * rate**length
                drafting_seconds = length * self.draft_model.seconds(count)
                speed = tokens / (plain_seconds + drafting_seconds + self._rows_seconds(count * length))
                if speed > best:
                    best, best_count = speed, count
        self.tokens_per_second = best
        return best_count

    def worth_guessing(self, chances: Sequence[float]) -> int:
        """How many of these further guesses, from the likeliest down, pay for a step of the draft model."""
        return self._best_count(chances, are_made=False)

    def worth_checking(self, chances: Sequence[float]) -> int:
        """The same for guesses that have been made, and cost only their rows."""
        return self._best_count(chances, are_made=True)

    def _best_count(self, chances: Sequence[float], are_made: bool) -> int:
        tokens, best_gain, best_count = 0.0, 0.0, 0
        for count, chance in enumerate(chances, 1):
            tokens += chance
            seconds = self._rows_seconds(count) + (0 if are_made else self.draft_model.seconds(count))
            gain = tokens - seconds * self.tokens_per_second
            if gain > best_gain:
                best_gain, best_count = gain, count
        return best_count

    def _rows_seconds(self, rows: int) -> float:
        return self.model.seconds(self.step_tokens + rows) - self.model.seconds(self.step_tokens)


def _some_counts(most: int) -> set[int]:
    return {min(2**power, most) for power in range(most.bit_length() + 1)} - {0}
