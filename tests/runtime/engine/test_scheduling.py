"""Whatever else an engine is doing, each request gets the answer that it would get alone."""

import contextlib
import random
from collections import Counter, defaultdict
from concurrent import futures
from functools import partial

import numpy as np
import pytest

from enginebox.runtime import RequestError, SamplingParams
from enginebox.runtime.backends import open_backend
from enginebox.runtime.backends.step import NO_ADAPTER, NO_BLOCK
from enginebox.runtime.bundle.bundle import Bundle
from enginebox.runtime.lora.adapters import with_adapters
from enginebox.runtime.options import Capacity, EngineOptions
from enginebox.runtime.protocol import Abort, Ended, Failed, PromptImage, Scored, Started, Token

from support.toy_model import (
    MAX_LENGTH,
    TOY_GRAMMAR,
    VOCAB_SIZE,
    TimedDraftModel,
    ToyBackend,
    run_to_end,
    toy_engine,
)

# The groups' windows, and whether there are recurrent layers.
LAYERS = [
    ((None,), False),
    ((None,), True),
    ((20, None, 20), False),
    ((17,), False),
    ((None, 2, 33), True),
]


class Unreliable(ToyBackend):
    """Now and then a step fails or is interrupted, before or after its work."""

    def __init__(self, capacity, rng):
        super().__init__(capacity)
        self._rng = rng

    def run(self, step):
        self._maybe_break()
        logits = super().run(step)
        self._maybe_break()
        return logits

    def _maybe_break(self):
        if self._rng.random() < 0.01:
            raise self._rng.choice([RuntimeError("bad luck"), KeyboardInterrupt()])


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


def random_images(rng, prompt):
    """Few different ones, so that requests share them."""
    images = []
    for start in (3, 14, 40):
        if start + 8 < len(prompt) and rng.random() < 0.3:
            shade = rng.randint(1, 2)
            patches = (shade + np.arange(18, dtype=np.float32) // 3).tobytes()
            images.append(PromptImage(start, 2, 3, bytes([shade]), patches))
    return tuple(images)


def next_turn(job, events):
    reply = [
        event for event in events if isinstance(event, Token) and (event.job, event.choice) == (job.id, 0)
    ]
    return (job.prompt + [event.token_id for event in reply])[:110]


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


def assert_accounted_for(pool, blocks):
    held = Counter(block for block in blocks if block != NO_BLOCK)
    assert pool.holders == [held[block] for block in range(pool.num_blocks)]
    assert pool.free == pool.num_blocks - len(held)


def assert_holds_only(cache, sequences):
    assert_accounted_for(cache.pool, [block for each in sequences for block in each.blocks])
    if hasattr(cache, "states"):
        assert_accounted_for(
            cache.states, [slot for each in sequences for slot in {each.state, each.next_state}]
        )


def checked_step(engine, draft_model):
    events = []
    with contextlib.suppress(KeyboardInterrupt):
        events = engine.step()
    sequences = [sequence for request in engine.scheduler.running for sequence in request.sequences]
    assert_holds_only(engine.scheduler.cache, sequences)
    if draft_model:
        assert_holds_only(draft_model.runner.cache, draft_model.runner._shadows.values())
    return events


def cramped_draft_model(rng, is_unreliable=False):
    """Its layers, too, are of any kind."""
    windows, is_recurrent = rng.choice(LAYERS)
    sizes = rng.randint(60, MAX_LENGTH), rng.randint(2, 6), rng.randint(8, 64), rng.randint(4, 16)
    capacity = Capacity(*sizes, windows, rng.randint(3, 12) * is_recurrent)
    return TimedDraftModel(Unreliable(capacity, rng) if is_unreliable else ToyBackend(capacity))


def on_toys(seed, rng):
    """The settings of a crowded engine, and of solo runs. Those have plain attention, which gives the same logits."""
    short_length = rng.choice([None, None, 40])
    windows, is_recurrent = LAYERS[seed % len(LAYERS)]
    crowded = {
        "blocks": rng.randint(8, 13),
        "batch_slots": rng.randint(6, 12),
        "budget": rng.randint(5, 48),
        "windows": windows,
        "state_slots": rng.randint(5, 20) * is_recurrent,
        "backend": partial(Unreliable, rng=rng) if seed % 3 == 0 else ToyBackend,
        "runs_ahead": seed % 2 == 1,
        "enable_prefix_caching": seed >= 10,
        "speculative_tokens": rng.choice([0, 7]),
        "max_loras": 1 + seed // 2 % 3,
        "beside_streams": rng.choice([0, 3, 20]),
    }
    if seed >= 30:
        crowded.update(speculative_tokens=7, draft_model=cramped_draft_model(rng, seed % 3 == 0))
    common = {"short_length": short_length, "takes_images": seed % 4 > 1}
    return crowded | common, {"budget": 512, "batch_slots": 128} | common


@pytest.fixture
def on_ranks(tmp_path):
    """The same for a real model in two processes, which may generate only the toy's tokens."""
    with contextlib.ExitStack() as stack:

        def settings(family):
            from enginebox.export import export

            from support.adapters import save_adapter
            from support.checkpoints import edit_json, save_checkpoint

            model = save_checkpoint(tmp_path, family)
            for seed, name in enumerate("abc"):
                save_adapter(tmp_path / name, model, seed, r=1 + 7 * seed)
            bundle = export(
                tmp_path, tmp_path / "bundle", tensor_parallel_size=2, enable_lora=True, max_loras=2
            )
            vocabulary = {"token_count": VOCAB_SIZE, "longest_token_chars": 1, "special_tokens": {}}
            edit_json(bundle / "manifest.json", vocabulary=vocabulary)
            options = EngineOptions(
                max_model_len=MAX_LENGTH,
                max_num_seqs=12,
                max_num_batched_tokens=23,
                kv_cache_tokens=144,
                threads=2,
                enable_lora=True,
                lora_modules=[f"{name}={tmp_path / name}" for name in "abc"],
            )
            options = with_adapters(options)
            backend = stack.enter_context(contextlib.closing(open_backend(Bundle.read(bundle), options)))
            alone = {"backend": lambda _: backend}
            return alone | {"speculative_tokens": 7, "max_loras": 2}, alone

        yield settings


# Between them, the families have windows, layers that share a cache, recurrent layers and experts.
@pytest.mark.parametrize("seed", [*range(45), "gemma4_text", "qwen3_5_text", "gpt_oss"])
def test_answers_in_a_crowded_tiny_pool_equal_solo_runs(seed, on_ranks, caplog):
    rng = random.Random(seed)
    crowded, solo_settings = on_ranks(seed) if isinstance(seed, str) else on_toys(seed, rng)
    engine, backend, admission = toy_engine(**crowded)
    stems = [rng.choices(range(1, VOCAB_SIZE), k=60) for _ in range(3)]
    jobs, aborted, events, slow_images = [], set(), [], []
    if crowded.get("takes_images"):
        getattr(backend, "_backend", backend).slow_images = slow_images
        engine._images.wait = lambda seconds: None

    def step():
        if slow_images and rng.random() < 0.4:
            slow_images.pop(0)()
        return checked_step(engine, crowded.get("draft_model"))

    while len(jobs) < 40:
        for _ in range(rng.choice([0, 0, 1, 3])):
            try:
                prompt, params = random_request(rng, stems)
                adapter = rng.choice([None, None, None, "a", "a", "b", "c"])
                if jobs and rng.random() < 0.2:
                    earlier = rng.choice(jobs)
                    prompt = next_turn(earlier, events) + prompt[-3:]
                    adapter = rng.choice([adapter, earlier.adapter])
                takes_grammar = not (params.use_beam_search or params.min_tokens) and rng.random() < 0.3
                jobs.append(admission.admit(prompt, params, grammar=TOY_GRAMMAR if takes_grammar else None))
            except RequestError as error:
                assert "KV cache holds" in str(error) or "recurrent state of only" in str(error)
            else:
                jobs[-1].adapter = adapter
                jobs[-1].images = random_images(rng, prompt) if crowded.get("takes_images") else ()
                engine.add(jobs[-1])
                futures.wait(compiled for _, compiled in engine._compiling.values())  # so that a seed repeats
        if jobs and rng.random() < 0.1:
            victim = rng.choice(jobs).id
            aborted.add(victim)
            engine.abort(Abort(victim))
        events += step()
    while engine.busy:
        events += step()

    assert not engine.scheduler.running and engine.load().kv_cache_usage == 0
    for step in getattr(backend, "steps", ()):
        assert len(set(step.adapter_of_each_token.tolist()) - {NO_ADAPTER}) <= crowded["max_loras"]
    # Few state slots keep the batch small.
    assert engine.load().preemptions > 0 or backend.capacity.num_state_slots
    assert "draft_model" not in crowded or engine.load().drafts.accepted > 0
    assert "The draft model failed" not in caplog.text or seed % 3 == 0
    unlucky = [event for event in events if isinstance(event, Failed) and "bad luck" in event.message]
    aborted.update(event.job for event in unlucky)
    together = answers(event for event in events if event not in unlucky)
    for job in jobs:
        solo, *_ = toy_engine(**solo_settings, enable_prefix_caching=False)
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


def test_prompts_are_read_in_small_pieces_only_while_others_stream():
    engine, backend, admission = toy_engine(budget=64, beside_streams=10)
    engine.add(admission.admit([1] * 64, SamplingParams(max_tokens=4, ignore_eos=True)))
    engine.add(admission.admit([2] * 150, SamplingParams(max_tokens=1)))
    run_to_end(engine)
    assert [len(step.token_ids) for step in backend.steps] == [64, 11, 11, 11, 64, 56]


def test_an_image_holds_up_only_its_own_prompts_and_is_encoded_and_read_once():
    engine, backend, admission = toy_engine(takes_images=True)
    backend.slow_images = []
    for last in (1, 2):
        job = admission.admit([1] * 32 + [last], SamplingParams(max_tokens=1))
        job.images = (PromptImage(3, 2, 3, b"", np.ones(18, np.float32).tobytes()),)
        engine.add(job)
    engine.add(admission.admit([2], SamplingParams(max_tokens=3, ignore_eos=True)))
    assert jobs_of([event for _ in range(4) for event in engine.step()], Token) == [2, 2, 2]
    (finish,) = backend.slow_images
    finish()
    assert jobs_of(run_to_end(engine), Token) == [0, 1]
    assert sum(len(step.token_ids) for step in backend.steps) == 3 + 33 + 1


@pytest.mark.parametrize("state_slots", [0, 4])
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_drafts_save_steps_on_text_that_repeats(runs_ahead, state_slots):
    steps = {}
    for speculative_tokens in (0, 7):
        engine, backend, admission = toy_engine(
            speculative_tokens=speculative_tokens, runs_ahead=runs_ahead, state_slots=state_slots
        )
        params = SamplingParams(max_tokens=100, temperature=0, ignore_eos=True)
        engine.add(admission.admit(list(range(1, VOCAB_SIZE)) * 3, params))
        run_to_end(engine)
        steps[speculative_tokens] = len(backend.steps)
    assert steps[0] == 100 + bool(state_slots) and steps[7] < 70  # a prompt pauses for its snapshot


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


def test_adapters_take_turns_and_a_busy_one_starves_no_other():
    engine, _, admission = toy_engine(max_loras=1)

    def add(*adapters):
        for adapter in adapters:
            job = admission.admit([1], SamplingParams(max_tokens=2, ignore_eos=True))
            job.adapter = adapter
            engine.add(job)

    add("a", "b", "a", None)
    assert jobs_of(engine.step(), Started) == [0, 2, 3]
    add("a", None, "b")
    started = [jobs_of(engine.step(), Started) for _ in range(4)]
    assert started == [[5], [1, 6], [], [4]]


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


@pytest.mark.parametrize(
    ("windows", "n", "room"), [((20,), 1, 140), ((None, 20, 20), 1, 109), ((20, None), 2, 29)]
)
def test_windows_let_a_request_outgrow_the_pool(windows, n, room):
    """Without them, the pool would hold 96 tokens."""
    engine, _, admission = toy_engine(blocks=6, budget=16, windows=windows)
    with pytest.raises(RequestError, match="needs room"):
        admission.admit([1] * 20, SamplingParams(max_tokens=room + 1, n=n))
    engine.add(admission.admit([1] * 20, SamplingParams(max_tokens=None, n=n, ignore_eos=True)))
    assert len(jobs_of(run_to_end(engine), Token)) == n * room and engine.load().preemptions == 0


def test_state_slots_limit_the_batch():
    engine, backend, admission = toy_engine(state_slots=6)
    with pytest.raises(RequestError, match=r"n is 5, but .* only 4 sequences"):
        admission.admit([1], SamplingParams(n=5))
    for token in range(1, 10):
        engine.add(admission.admit([token] * 30, SamplingParams(max_tokens=40, ignore_eos=True)))
    run_to_end(engine)
    assert max(len(step.context_lens) for step in backend.steps) == 4 and engine.load().preemptions == 0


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
