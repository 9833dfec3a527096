"""From a request's fields to its tokens, on a model whose logits never change, so that the answer is known."""

import itertools

import numpy as np
import pytest
import torch
import transformers

from enginebox.runtime import SamplingParams
from enginebox.runtime.backends.cpu.backend import HostLogits
from enginebox.runtime.protocol import Token

from support.toy_model import EOS, VOCAB_SIZE, ToyBackend, run_to_end, toy_engine

LOGITS = np.float32([-1, 0.5, 3, 2.6, 2.1, 1.7, 1.2, 0.8, 0.2, -0.3, -0.6, -2])
BEST, SECOND, THIRD = 2, 3, 4
CHECKPOINT_DEFAULTS = {"temperature": 0.5, "top_k": 2, "top_p": 0.6, "min_p": 0.3, "repetition_penalty": 1.5}
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


class ConstantModel(ToyBackend):
    def run(self, step):
        self.steps.append(step)
        return HostLogits(np.tile(LOGITS, (len(step.logit_rows), 1)), VOCAB_SIZE)


def generate(prompt=(1,), engine_options=None, **fields):
    """The token events of each choice."""
    engine, _, admission = toy_engine(blocks=160, backend=ConstantModel, **engine_options or {})
    params = SamplingParams(**{"seed": 0, "max_tokens": 40, **fields})
    engine.add(admission.admit(prompt, params))
    tokens = [event for event in run_to_end(engine) if isinstance(event, Token)]
    return [[token for token in tokens if token.choice == choice] for choice in range(params.n)]


def generate_ids(**fields):
    return [[token.token_id for token in choice] for choice in generate(**fields)]


def assert_share(outcomes, probability):
    """Within four standard deviations, and so exactly if the probability is 0 or 1."""
    deviation = np.sqrt(probability * (1 - probability) / outcomes.size)
    assert abs(outcomes.mean() - probability) <= 4 * deviation


@pytest.mark.parametrize(
    ("fields", "warper"),
    [
        ({"temperature": 0.5}, transformers.TemperatureLogitsWarper(0.5)),
        ({"temperature": 2}, transformers.TemperatureLogitsWarper(2.0)),
        ({"top_k": 1}, transformers.TopKLogitsWarper(1)),
        ({"top_k": 3}, transformers.TopKLogitsWarper(3)),
        ({"top_p": 0.8}, transformers.TopPLogitsWarper(0.8)),
        ({"min_p": 0.15}, transformers.MinPLogitsWarper(0.15)),
    ],
)
def test_tokens_are_independent_draws_from_the_distribution_of_transformers(fields, warper):
    expected = warper(None, torch.tensor(LOGITS).double()[None])[0].softmax(-1).numpy()
    tokens = np.array(generate_ids(n=16, max_tokens=150, ignore_eos=True, **fields))
    for token_id, probability in enumerate(expected):
        assert_share(tokens == token_id, probability)
    coincidence = (expected**2).sum()
    assert_share(tokens[:, ::2] == tokens[:, 1::2], coincidence)
    assert_share(tokens[::2] == tokens[1::2], coincidence)


def test_each_seed_and_choice_has_tokens_of_its_own():
    seeds = (0, 1, 2, 2**32, -1)
    choices = [choice for seed in seeds for choice in generate_ids(seed=seed, n=2, ignore_eos=True)]
    assert all(one != other for one, other in itertools.combinations(choices, 2))


@pytest.mark.parametrize("name", CHECKPOINT_DEFAULTS)
def test_the_checkpoint_s_default_applies_unless_the_request_has_a_value(name):
    default = {name: CHECKPOINT_DEFAULTS[name]}
    checkpoint = {"engine_options": {"sampling_defaults": default}}
    assert generate_ids(**checkpoint) == generate_ids(**default) != generate_ids()
    assert generate_ids(**checkpoint, **{name: NEUTRAL[name]}) == generate_ids()


@pytest.mark.parametrize("min_tokens", [0, 1, 5])
@pytest.mark.parametrize(
    ("stop", "fields"),
    [(EOS, {}), (7, {"stop_token_ids": [7]}), (7, {"stop_token_ids": [7], "ignore_eos": True})],
)
def test_a_favoured_stop_token_comes_right_after_min_tokens(min_tokens, stop, fields):
    (tokens,) = generate(temperature=0, min_tokens=min_tokens, logit_bias={stop: 10}, **fields)
    assert [token.token_id for token in tokens] == [BEST] * min_tokens + [stop]
    assert tokens[-1].finish_reason == "stop"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"presence_penalty": 1}, [BEST, SECOND, THIRD, BEST, BEST]),
        ({"frequency_penalty": 0.3}, [BEST, BEST, SECOND, BEST, SECOND]),
        # The prompt holds BEST. The bias takes THIRD to 2.8, and it is penalised only once it has been drawn.
        ({"repetition_penalty": 1.5, "logit_bias": {THIRD: 0.7}}, [THIRD, SECOND, BEST, BEST, BEST]),
    ],
)
def test_each_penalty_works_alone(fields, expected):
    assert generate_ids(prompt=[BEST], temperature=0, max_tokens=5, **fields) == [expected]


@pytest.mark.parametrize("search", [{"temperature": 0.5, "top_k": 3}, {"use_beam_search": True}])
def test_logprobs_are_the_model_s_own_whatever_changed_the_scores(search):
    expected = torch.tensor(LOGITS).log_softmax(0).tolist()
    changes = {"logit_bias": {9: 5}, "repetition_penalty": 1.3, "frequency_penalty": 0.5}
    for choice in generate(n=2, max_tokens=6, logprobs=2, **changes, **search):
        assert 9 in [token.token_id for token in choice]
        for token in choice:
            assert token.logprob == pytest.approx(expected[token.token_id], abs=1e-5)
            assert token.top == [(top, pytest.approx(expected[top], abs=1e-5)) for top in (BEST, SECOND)]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_penalties_and_min_tokens_take_effect_in_the_middle_of_a_draft(runs_ahead):
    drafting = {"speculative_tokens": 7, "runs_ahead": runs_ahead}
    common = {"prompt": [BEST] * 20, "temperature": 0, "engine_options": drafting}
    for run in range(6, 14):
        (tokens,) = generate_ids(frequency_penalty=0.4 / (run - 0.5), **common)
        assert tokens[: run + 1] == [BEST] * run + [SECOND]
        assert generate_ids(min_tokens=run, logit_bias={EOS: 10}, **common) == [[BEST] * run + [EOS]]
