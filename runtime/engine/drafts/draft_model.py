"""Drafts from a small model, for those sequences and of those lengths that make the whole batch faster."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field

from ...errors import DeviceError
from ...util.logs import describe_fault
from ..schedule import Schedule
from ..sequence import Sequence
from .acceptance import Acceptance, Odds
from .draft_runner import DraftRunner, Guess
from .payoff import Payoff
from .speculation import Proposer
from .step_times import StepTimes

logger = logging.getLogger(__name__)

# Hopeful, since only a try can correct it.
_FIRST_ODDS = Odds(rate=0.8, confidence=0.7)
# Nobody knows where a reply will end. It is expected to go on for this long, or for as long as it has.
_USUAL_REPLY_TOKENS = 256
# The most of a reply's remaining time that is spent on having the draft model read what came before.
_CATCH_UP_SHARE = 0.25
# A draft model that seemed too slow may only have been disturbed, so this share of the time goes on timing it.
_TIMING_SHARE = 0.005


@dataclass
class _Record:
    """Of one sequence."""

    acceptance: Acceptance = field(default_factory=lambda: Acceptance(prior_weight=8, fading=0.96))
    odds: Odds = _FIRST_ODDS
    start: int = 0
    guesses: list[Guess] = field(default_factory=list)
    """The latest, for the tokens from `start` on, whether or not they went into a draft."""
    chance: float = 1.0
    """That all of those are right."""


class DraftModel(Proposer):
    def __init__(self, runner: DraftRunner) -> None:
        self.runner = runner
        self._model_times = StepTimes()
        self._overall = Acceptance(prior_weight=8, fading=0.995)
        self._idle_seconds = 0.0

    def note_step(self, tokens: int, seconds: float) -> None:
        self._model_times.add(tokens, seconds)
        self._idle_seconds += seconds

    def propose(self, limits: dict[Sequence, int], schedule: Schedule) -> dict[Sequence, list[int]]:
        self.needs_newest_tokens = False
        self.runner.release_stopped()
        if not limits:
            return {}
        try:
            return self._propose(limits, schedule)
        except BaseException as error:
            self.runner.release_all()  # nobody knows how much of its step was done
            if isinstance(error, DeviceError) or not isinstance(error, Exception):
                raise
            logger.error("The draft model failed, so this step has no drafts: %s", describe_fault(error))
            return {}

    def close(self) -> None:
        self.runner.backend.close()

    def _propose(self, limits: dict[Sequence, int], schedule: Schedule) -> dict[Sequence, list[int]]:
        runner = self.runner
        if not runner.times.covers(1) or runner.times.seconds(1) < _TIMING_SHARE * self._idle_seconds:
            self._idle_seconds = 0
            runner.time_a_step()
        self._learn(list(limits))

        streams = sum(sequence.generated > 0 for sequence, _ in schedule.chunks)
        if not (runner.times.covers(1) and self._model_times.covers(streams)):
            return {}
        payoff = Payoff(self._model_times, runner.times, streams, schedule.tokens)
        chosen = self._choose(limits, payoff)
        self.needs_newest_tokens = bool(chosen)
        known = {sequence: limits[sequence] for sequence in chosen if sequence.tokens[-1] >= 0}
        return self._draft(known, payoff) if known else {}

    def _learn(self, sequences: list[Sequence]) -> None:
        """Compares the latest guesses with the tokens that came."""
        self._overall.fade()
        prior = self._overall.odds(_FIRST_ODDS)
        for sequence in sequences:
            record = sequence.draft_state = sequence.draft_state or _Record()
            record.acceptance.fade()
            for guess, token_id in zip(record.guesses, sequence.tokens[record.start :]):
                if token_id < 0:
                    break
                for acceptance in (record.acceptance, self._overall):
                    acceptance.add(guess.token_id == token_id, guess.confidence)
                if guess.token_id != token_id:
                    break
            record.start, record.guesses, record.chance = len(sequence.tokens), [], 1.0
            record.odds = record.acceptance.odds(prior)

    def _choose(self, limits: dict[Sequence, int], payoff: Payoff) -> list[Sequence]:
        step_seconds = self._model_times.seconds(payoff.streams)
        able = [sequence for sequence in limits if self._can_catch_up(sequence, step_seconds)]
        able.sort(key=lambda sequence: -sequence.draft_state.odds.rate)
        del able[self.runner.backend.capacity.max_running :]
        rates = [sequence.draft_state.odds.rate for sequence in able]
        return able[: payoff.plan(rates, max(limits.values()))]

    def _can_catch_up(self, sequence: Sequence, step_seconds: float) -> bool:
        length = len(sequence.tokens)
        if length > self.runner.max_length:
            return False
        to_come = min(sequence.request.max_length - length, max(_USUAL_REPLY_TOKENS, sequence.generated))
        return self.runner.seconds_to_catch_up(sequence) < _CATCH_UP_SHARE * to_come * step_seconds

    def _draft(self, limits: dict[Sequence, int], payoff: Payoff) -> dict[Sequence, list[int]]:
        """Lengthens all drafts together, a token at a time, for as long as the draft model is confident enough."""
        self._idle_seconds = 0
        drafts: dict[Sequence, list[int]] = {}
        guesses = self.runner.first_guesses(list(limits))
        while guesses:
            kept = _worth_checking(guesses, payoff)
            for sequence in kept:
                drafts.setdefault(sequence, []).append(guesses[sequence].token_id)
            payoff.step_tokens += len(kept)
            unfinished = [sequence for sequence in kept if len(drafts[sequence]) < limits[sequence]]
            latest = {sequence: drafts[sequence][-1] for sequence in _worth_guessing(unfinished, payoff)}
            guesses = self.runner.next_guesses(latest, max(limits.values()))
        self.runner.end_round()
        return drafts


def _worth_checking(guesses: dict[Sequence, Guess], payoff: Payoff) -> list[Sequence]:
    chances = {}
    for sequence, guess in guesses.items():
        record = sequence.draft_state
        record.guesses.append(guess)
        chances[sequence] = record.chance = record.chance * record.odds.chance(guess.confidence)
    count = payoff.worth_checking(sorted(chances.values(), reverse=True))
    return _likeliest(chances, count)


def _worth_guessing(sequences: list[Sequence], payoff: Payoff) -> list[Sequence]:
    chances = {
        sequence: sequence.draft_state.chance * sequence.draft_state.odds.rate for sequence in sequences
    }
    count = payoff.worth_guessing(sorted(chances.values(), reverse=True))
    return _likeliest(chances, count)


def _likeliest(chances: dict[Sequence, float], count: int) -> list[Sequence]:
    return sorted(chances, key=chances.__getitem__, reverse=True)[:count]
