"""When a draft model is used, and for how many tokens. test_scheduling.py shows that it changes no answer."""

import random

import pytest

from enginebox.runtime import SamplingParams
from enginebox.runtime.backends.cpu.backend import HostLogits
from enginebox.runtime.engine.drafts.step_times import StepTimes
from enginebox.runtime.options import Capacity

from support.toy_model import MAX_LENGTH, VOCAB_SIZE, TimedDraftModel, ToyBackend, run_to_end, toy_engine

ROOMY = Capacity(MAX_LENGTH, 64, 64, 256)


class Sloppy(ToyBackend):
    """In a share of its steps, it guesses the least likely token."""

    def __init__(self, wrong_share):
        super().__init__(ROOMY)
        self.wrong_share = wrong_share
        self._rng = random.Random(0)

    def run(self, step):
        logits = super().run(step)
        if self._rng.random() >= self.wrong_share:
            return logits
        return HostLogits(-logits.rows(len(step.logit_rows)), VOCAB_SIZE)


def on_two_cores(tokens):
    """Memory limits the first four rows, and arithmetic the rest."""
    return max(1, tokens / 4)


def drafting(draft_backend=None, draft_seconds=lambda tokens: on_two_cores(tokens) / 12, **options):
    draft_backend = draft_backend or ToyBackend(ROOMY)
    draft_model = TimedDraftModel(draft_backend, on_two_cores, draft_seconds)
    engine, backend, admission = toy_engine(
        blocks=256, batch_slots=64, speculative_tokens=7, draft_model=draft_model, **options
    )

    def add(clients=1, prompt_length=8, max_tokens=100):
        params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
        for client in range(clients):
            engine.add(admission.admit([1 + client % 11] * prompt_length, params))

    return engine, backend, draft_backend, add


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_good_draft_model_saves_most_steps(runs_ahead):
    engine, backend, _, add = drafting(runs_ahead=runs_ahead)
    add()
    run_to_end(engine)
    counts = engine.load().drafts
    assert len(backend.steps) < 35 and counts.accepted == counts.tokens == 100 - len(backend.steps)


@pytest.mark.parametrize("windows, state_slots", [((20, None), 0), ((None,), 6)])
def test_guesses_are_right_with_windows_and_recurrent_layers(windows, state_slots):
    engine, _, _, add = drafting(ToyBackend(Capacity(MAX_LENGTH, 4, 64, 64, windows, state_slots)))
    add()
    run_to_end(engine)
    counts = engine.load().drafts
    assert counts.accepted == counts.tokens > 2 * counts.drafts


def test_drafts_shorten_with_more_load_and_with_worse_guesses():
    def guesses_per_step(clients, wrong_share):
        engine, backend, _, add = drafting(Sloppy(wrong_share))
        add(clients)
        run_to_end(engine)
        return engine.load().drafts.tokens / clients / len(backend.steps)

    assert guesses_per_step(1, 0.2) > guesses_per_step(2, 0.2) > guesses_per_step(4, 0.2)
    assert guesses_per_step(1, 0) > guesses_per_step(1, 0.4) > guesses_per_step(1, 0.9)


def test_the_draft_model_reads_nothing_under_a_load_that_leaves_no_time():
    engine, _, draft_backend, add = drafting()
    add(clients=16)
    run_to_end(engine)
    assert {len(step.token_ids) for step in draft_backend.steps} == {1}  # it is only timed


def test_the_engine_runs_ahead_while_drafts_do_not_pay():
    engine, backend, _, add = drafting(runs_ahead=True)
    add(clients=16, prompt_length=4)
    run_to_end(engine)
    assert backend.steps_queued_in_time == len(backend.steps) - 1


def test_a_bad_draft_model_is_rarely_asked_and_gets_another_chance():
    engine, _, draft_backend, add = drafting(Sloppy(1), draft_seconds=lambda tokens: 0.3)
    for _ in range(3):
        add()
        run_to_end(engine)
    assert engine.load().drafts.accepted == 0 and len(draft_backend.steps) < 90
    draft_backend.wrong_share = 0
    add()
    run_to_end(engine)
    assert engine.load().drafts.accepted > 30


def test_a_draft_model_that_was_slow_once_is_timed_again():
    times = iter([2])
    engine, _, _, add = drafting(draft_seconds=lambda tokens: next(times, 0.05))
    for _ in range(6):
        add()
        run_to_end(engine)
    assert engine.load().drafts.accepted > 100


def test_a_long_prompt_is_not_read_again_for_a_short_reply():
    engine, _, _, add = drafting()
    add(max_tokens=20)
    run_to_end(engine)
    before = engine.load().drafts.drafts
    add(prompt_length=150, max_tokens=5)
    run_to_end(engine)
    assert engine.load().drafts.drafts == before > 0


def test_step_times_pass_over_disturbed_steps():
    times = StepTimes()
    for tokens, seconds in [(1, 1), (1, 9), (2, 7), (4, 1), (40, 10)]:
        times.add(tokens, seconds)
    assert [times.seconds(tokens) for tokens in (1, 2, 4, 8, 80)] == [1, 1, 1, 2, 20]
    for _ in range(5):
        times.add(40, 19)
    assert times.seconds(8) == 3
