"""A fault in the engine ends the request that caused it, and no other."""

import contextlib
import functools
import itertools

import msgspec
import numpy as np
import pytest

from enginebox.runtime import SamplingParams
from enginebox.runtime.backends.cpu.backend import HostLogits
from enginebox.runtime.errors import DeviceError
from enginebox.runtime.protocol import Failed, Token
from enginebox.runtime.sampling import host_draws

from support.toy_model import ToyBackend, run_to_end, toy_engine

CURSED_POSITION = 100
BYSTANDERS = [{}, {"n": 3}, {"n": 2, "use_beam_search": True}, {"echo": True, "logprobs": 1}]


@pytest.fixture(params=[0, 24], ids=["attention", "recurrent"])
def state_slots(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["in lockstep", "running ahead"])
def run_beside_bystanders(request, state_slots):
    return functools.partial(
        _run_beside_bystanders, {"runs_ahead": request.param, "state_slots": state_slots}
    )


def _run_beside_bystanders(options, backend=ToyBackend, change_job=lambda job: job, **fields):
    """The message with which the culprit failed. Everyone else must be untouched."""

    def run(backend, with_culprit):
        engine, _, admission = toy_engine(backend=backend, **options)
        for extra in BYSTANDERS:
            engine.add(
                admission.admit([1, 2, 3], SamplingParams(max_tokens=20, ignore_eos=True, seed=1, **extra))
            )
        culprit = admission.admit([4] * 98, SamplingParams(max_tokens=9, ignore_eos=True, seed=2, **fields))
        if with_culprit:
            engine.add(change_job(culprit))
        events = run_to_end(engine)
        assert engine.load().kv_cache_usage == 0
        tokens = [event for event in events if isinstance(event, Token) and event.job != culprit.id]
        failures = [event for event in events if isinstance(event, Failed)]
        assert [event.job for event in failures] == [culprit.id] * with_culprit
        return sorted(tokens, key=lambda token: (token.job, token.choice)), failures

    tokens, (failure,) = run(backend, with_culprit=True)
    assert tokens == run(ToyBackend, with_culprit=False)[0]
    return failure.message


class Raising(ToyBackend):
    error = RuntimeError("out of workspace")

    def run(self, step):
        logits = super().run(step)  # so that the failed step has written to the pool
        if CURSED_POSITION in step.positions:
            raise self.error
        return logits


class RaisingAtOnce(ToyBackend):
    """Fails the second step, in which the bystanders' choices first copy a block, before it has done anything."""

    def run(self, step):
        if 60 in step.positions:
            raise RuntimeError("out of workspace")
        return super().run(step)


class ReturningNan(ToyBackend):
    def run(self, step):
        logits = super().run(step)
        for row in np.flatnonzero(step.positions[step.logit_rows] >= 97):
            logits.row(row)[3] = np.nan
        return logits


@pytest.mark.parametrize("fields", BYSTANDERS)
def test_a_failed_step_is_tried_again_request_by_request(run_beside_bystanders, fields):
    assert "out of workspace" in run_beside_bystanders(Raising, **fields)


def test_the_block_copies_of_a_failed_step_are_tried_again_too(run_beside_bystanders):
    assert "out of workspace" in run_beside_bystanders(RaisingAtOnce)


@pytest.mark.parametrize("fields", BYSTANDERS)
def test_nan_logits_end_their_own_request(run_beside_bystanders, fields):
    assert "not finite" in run_beside_bystanders(ReturningNan, **fields)


def test_a_fault_in_sampling_ends_its_own_request(run_beside_bystanders, monkeypatch):
    def broken_draw(*_):
        raise RuntimeError("the batch failed")

    def sample_token(scores, draw, real=host_draws.sample_token):
        return 1 / 0 if draw.top_k == 7 else real(scores, draw)

    monkeypatch.setattr(HostLogits, "draw", broken_draw)
    monkeypatch.setattr(host_draws, "sample_token", sample_token)
    assert "division by zero" in run_beside_bystanders(top_k=7)


def test_a_grammar_that_does_not_compile_ends_its_own_request(run_beside_bystanders):
    assert "grammar" in run_beside_bystanders(
        change_job=lambda job: msgspec.structs.replace(job, grammar="(")
    )


def test_an_unsound_device_ends_the_engine(run_beside_bystanders):
    class Unsound(Raising):
        error = DeviceError("illegal address")

    with pytest.raises(DeviceError):
        run_beside_bystanders(Unsound)


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("fields", BYSTANDERS)
def test_requests_outlive_an_interrupt_that_comes_while_the_model_runs(runs_ahead, fields, state_slots):
    """Ctrl-C in one call of an `LLM` leaves its open streams in the engine."""

    def tokens(interrupted_call):
        engine, backend, admission = toy_engine(runs_ahead=runs_ahead, state_slots=state_slots)
        name = "_wait" if runs_ahead else "run"
        real, calls = getattr(backend, name), itertools.count()

        def interrupting(*arguments):
            result = real(*arguments)
            if next(calls) == interrupted_call:
                raise KeyboardInterrupt
            return result

        setattr(backend, name, interrupting)
        engine.add(admission.admit([3] * 14, SamplingParams(max_tokens=6, ignore_eos=True, seed=1, **fields)))
        events = []
        for _ in range(10):
            with contextlib.suppress(KeyboardInterrupt):
                events += engine.step()
        assert not engine.busy
        return [event for event in events if isinstance(event, (Token, Failed))]

    expected = tokens(None)
    assert all(tokens(call) == expected for call in range(6))
