"""Whatever else an engine is doing, each request gets the answer that it would get alone."""

import random
from collections import Counter, defaultdict
from concurrent import futures

import pytest

from enginebox.runtime import RequestError, SamplingParams
from enginebox.runtime.protocol import Abort, Ended, Failed, Scored, Started, Token

from support.toy_model import TOY_GRAMMAR, VOCAB_SIZE, run_to_end, toy_engine


def random_request(rng, stems):
    prompt = rng.choice(stems)[: rng.randint(1, 60)] + rng.choices(range(1, VOCAB_SIZE), k=rng.randint(0, 9))
    fields = {"max_tokens": rng.randint(1, 40), "logprobs": rng.choice([0, 2]), "seed": rng.getrandbits(32)}
    kind = rng.choice(["greedy", "greedy", "sampled", "forked", "beams", "scored", "penalised"])
    if kind == "beams":
        return prompt, SamplingParams(**fields, n=rng.randint(1, 4), use_beam_search=True)
    fields["temperature"] = 0 if kind == "greedy" else 0.8
    if kind == "forked":
        fields["n"] = rng.randint(2, 4)
    if kind == "scored":
        fields.update(echo=True, max_tokens=rng.randint(0, 5), n=rng.randint(1, 2))
    if kind == "penalised":
        fields.update(
            repetition_penalty=1.2, frequency_penalty=0.1, min_tokens=rng.randint(1, fields["max_tokens"])
        )
        fields["logit_bias"] = {rng.randrange(VOCAB_SIZE): 1.5}
    return prompt, SamplingParams(**fields)


def answers(events):
    """For each job, and for its prompt and each of its choices, what was said of it."""
    said = defaultdict(lambda: defaultdict(list))
    for event in events:
        assert not isinstance(event, Failed), event
        if isinstance(event, Token):
            said[event.job][event.choice].append(
                (event.token_id, event.logprob, event.top, event.finish_reason)
            )
        elif isinstance(event, Scored):
            said[event.job]["prompt"] += zip(event.logprobs, event.top, strict=True)
        elif isinstance(event, Ended):
            said[event.job]["ended"].append(True)
    return said


def assert_blocks_are_accounted_for(scheduler):
    sequences = [sequence for request in scheduler.running for sequence in request.sequences]
    held = Counter(block for sequence in sequences for block in sequence.blocks)
    assert scheduler.cache.pool.holders == [held[block] for block in range(scheduler.cache.pool.num_blocks)]
    assert scheduler.cache.pool.free == scheduler.cache.pool.num_blocks - len(held)


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("seed", range(16))
def test_answers_in_a_crowded_tiny_pool_equal_solo_runs(seed, runs_ahead):
    rng = random.Random(seed)
    short_length = rng.choice([None, None, 40])
    engine, _, admission = toy_engine(
        blocks=rng.randint(9, 14),
        batch_slots=rng.randint(6, 12),
        budget=rng.randint(5, 48),
        short_length=short_length,
        runs_ahead=runs_ahead,
        enable_prefix_caching=seed % 4 != 0,
        speculative_tokens=rng.choice([0, 7]),
    )
    stems = [rng.choices(range(1, VOCAB_SIZE), k=60) for _ in range(3)]
    jobs, aborted, events = [], set(), []
    while len(jobs) < 40:
        for _ in range(rng.choice([0, 0, 1, 3])):
            try:
                prompt, params = random_request(rng, stems)
                takes_grammar = not (params.use_beam_search or params.min_tokens) and rng.random() < 0.3
                jobs.append(admission.admit(prompt, params, grammar=TOY_GRAMMAR if takes_grammar else None))
            except RequestError as error:
                assert "KV cache holds" in str(error)
            else:
                engine.add(jobs[-1])
                futures.wait(compiled for _, compiled in engine._compiling.values())  # so that a seed repeats
        if jobs and rng.random() < 0.1:
            victim = rng.choice(jobs).id
            aborted.add(victim)
            engine.abort(Abort(victim))
        events += engine.step()
        assert_blocks_are_accounted_for(engine.scheduler)
    while engine.busy:
        events += engine.step()
        assert_blocks_are_accounted_for(engine.scheduler)

    assert engine.load().kv_cache_usage == 0
    assert engine.load().preemptions > 0
    together = answers(events)
    for job in jobs:
        solo, *_ = toy_engine(
            budget=512, batch_slots=128, short_length=short_length, enable_prefix_caching=False
        )
        solo.add(job)
        alone = answers(run_to_end(solo))[job.id]
        if job.id in aborted:
            assert all(said == alone[part][: len(said)] for part, said in together[job.id].items())
        else:
            assert together[job.id] == alone


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    engine, backend, admission = toy_engine(budget=512)
    prefix = random.Random(0).choices(range(1, VOCAB_SIZE), k=64)
    for last in range(1, 9):
        engine.add(admission.admit([*prefix, last], SamplingParams(max_tokens=1)))
    cached = [event.cached_tokens for event in run_to_end(engine) if isinstance(event, Started)]
    assert cached == [0] + [64] * 7
    assert [len(step.token_ids) for step in backend.steps] == [65, 7]


def test_choices_share_one_computation_of_the_prompt():
    engine, backend, admission = toy_engine()
    engine.add(admission.admit([3] * 40, SamplingParams(max_tokens=2, n=8, ignore_eos=True)))
    run_to_end(engine)
    assert [len(step.token_ids) for step in backend.steps] == [40, 8]


def test_a_long_prompt_does_not_stop_running_requests():
    engine, _, admission = toy_engine(budget=16)
    running = admission.admit([1], SamplingParams(max_tokens=30, ignore_eos=True))
    engine.add(running)
    engine.add(admission.admit([2] * 150, SamplingParams(max_tokens=1)))
    for _ in range(9):
        assert [event.job for event in engine.step() if isinstance(event, Token)] == [running.id]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_drafts_save_steps_on_text_that_repeats(runs_ahead):
    steps = {}
    for speculative_tokens in (0, 7):
        engine, backend, admission = toy_engine(speculative_tokens=speculative_tokens, runs_ahead=runs_ahead)
        params = SamplingParams(max_tokens=100, temperature=0, ignore_eos=True)
        engine.add(admission.admit(list(range(1, VOCAB_SIZE)) * 3, params))
        run_to_end(engine)
        steps[speculative_tokens] = len(backend.steps)
    assert steps[0] == 100 and steps[7] < 70


def test_each_step_is_queued_before_the_last_is_waited_for():
    engine, backend, admission = toy_engine(runs_ahead=True)
    common = {"max_tokens": 30, "ignore_eos": True}
    for fields in ({}, {"n": 2}, {"repetition_penalty": 1.2, "logprobs": 3}, {"min_tokens": 9}):
        engine.add(admission.admit([1, 2, 3], SamplingParams(**common, **fields)))
    # Beams need the host between steps, so they join every second step and hold nobody up.
    engine.add(
        admission.admit([4], SamplingParams(max_tokens=15, n=2, use_beam_search=True, ignore_eos=True))
    )
    run_to_end(engine)
    assert len(backend.steps) == 30 and backend.steps_queued_in_time == 29
    assert [len(step.context_lens) for step in backend.steps[1:5]] == [5, 7, 5, 7]


def test_beams_join_every_step_when_they_are_the_majority():
    engine, backend, admission = toy_engine(runs_ahead=True)
    engine.add(admission.admit([1], SamplingParams(max_tokens=20, ignore_eos=True)))
    engine.add(
        admission.admit([4], SamplingParams(max_tokens=19, n=4, use_beam_search=True, ignore_eos=True))
    )
    run_to_end(engine)
    assert len(backend.steps) == 20


def jobs_of(events, kind):
    return [event.job for event in events if isinstance(event, kind)]


def test_a_preempted_request_keeps_its_place_and_starts_only_once():
    engine, _, admission = toy_engine(blocks=4, batch_slots=2)
    for token in (1, 2, 3):
        engine.add(admission.admit([token] * 16, SamplingParams(max_tokens=40, ignore_eos=True)))
    events = run_to_end(engine)
    assert engine.load().preemptions > 0 and jobs_of(events, Started) == [0, 1, 2]
    tokens = jobs_of(events, Token)
    assert (
        tokens[: tokens.index(2)].count(0) == 40
    )  # the third waited behind the second, until there was room


def test_a_request_that_waits_for_a_shared_prefix_keeps_its_place():
    engine, _, admission = toy_engine(batch_slots=2)
    for prompt in ([1] * 20, [1] * 20, [2], [3], [4]):
        engine.add(admission.admit(prompt, SamplingParams(max_tokens=1)))
    assert jobs_of(run_to_end(engine), Started) == [0, 2, 1, 3, 4]


def test_a_prompt_waits_until_it_fits_and_is_computed_once():
    engine, backend, admission = toy_engine(blocks=6, budget=16)
    for prompt in ([1] * 40, [2] * 70):
        engine.add(admission.admit(prompt, SamplingParams(max_tokens=8, ignore_eos=True)))
    run_to_end(engine)
    assert sum(len(step.token_ids) for step in backend.steps) == 40 + 70 + 2 * 7


@pytest.mark.parametrize(
    ("blocks", "length", "n", "room"), [(64, 150, 1, 10), (2, 5, 1, 28), (2, 32, 1, 1), (5, 20, 2, 29)]
)
def test_a_request_that_just_fits_finishes_and_one_token_more_is_refused(blocks, length, n, room):
    engine, _, admission = toy_engine(blocks=blocks)
    with pytest.raises(RequestError, match="needs room"):
        admission.admit([1] * length, SamplingParams(max_tokens=room + 1, n=n))
    for max_tokens in (room, None):
        engine.add(admission.admit([1] * length, SamplingParams(max_tokens=max_tokens, n=n, ignore_eos=True)))
        events = [event for _ in range(40) for event in engine.step()]
        assert len(jobs_of(events, Token)) == n * room and not engine.busy


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_aborting_one_choice_leaves_the_others_as_they_were(runs_ahead):
    def run(aborts):
        engine, _, admission = toy_engine(runs_ahead=runs_ahead)
        engine.add(admission.admit([1, 2], SamplingParams(max_tokens=20, n=3, seed=0, ignore_eos=True)))
        events = [event for _ in range(4) for event in engine.step()]
        if aborts:
            engine.abort(Abort(0, choice=0))
        return answers(events + run_to_end(engine))[0]

    whole, cut = run(aborts=False), run(aborts=True)
    assert len(cut[0]) <= 4 and (cut[1], cut[2]) == (whole[1], whole[2])


def test_a_request_aborted_while_its_grammar_compiles_never_runs():
    engine, _, admission = toy_engine()
    job = admission.admit([1], SamplingParams(), grammar=TOY_GRAMMAR)
    engine.add(job)
    engine.abort(Abort(job.id))
    assert run_to_end(engine) == []
