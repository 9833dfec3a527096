"""The backend, the plugin and the kernels together give transformers' tokens."""

from collections import Counter

import pytest

from enginebox.runtime import LLM, SamplingParams

from support.checkpoints import random_ids
from support.machine_kinds import MACHINES
from support.oracle import assert_generates_as, assert_greedy

SMALL = {"max_num_seqs": 4, "kv_cache_tokens": 256}
TOLERANCES = {"float16": 0.03, "bfloat16": 0.25}
# The interpreter is slow, so the doubles get fewer families.
FAMILIES = [("llama", "float16"), ("gemma4_text", "bfloat16"), ("gpt2", "float16")]
MORE_FAMILIES = [("gemma2", "bfloat16"), ("bloom", "float16"), ("qwen3", "bfloat16"), ("gpt_neox", "float16")]


def on(machines, families):
    return [pytest.param(*each.values, *family, marks=each.marks) for each in machines for family in families]


@pytest.mark.parametrize(
    ("machine", "variant", "dtype"),
    on(MACHINES, FAMILIES) + on(MACHINES[1:], MORE_FAMILIES),
    indirect=["machine"],
)
def test_matches_transformers(machine, variant, dtype):
    made = machine.model(variant, dtype)
    with LLM(made.bundle, max_num_batched_tokens=19, **SMALL) as llm:
        prompts = [random_ids(length, seed=length) for length in (26, 1, 4)]
        assert_generates_as(llm, made.model, prompts, new_tokens=4, tolerance=TOLERANCES[dtype])


def test_graphs_give_the_tokens_of_eager_steps(machine, monkeypatch):
    from enginebox.trt_plugins.driver import Device

    params = SamplingParams(max_tokens=4, n=3, seed=5, top_p=0.9, ignore_eos=True)
    answers, replays = [], Counter()

    def replay(device, graph, real=Device.replay):
        replays[enforce_eager] += 1
        real(device, graph)

    for enforce_eager in (False, True):
        with LLM(machine.model().bundle, enforce_eager=enforce_eager, **SMALL) as llm:
            monkeypatch.setattr(Device, "replay", replay)
            answers.append([choice.token_ids for choice in llm.generate([random_ids(5)], params)[0].choices])
    assert answers[0] == answers[1] and len(set(map(tuple, answers[0]))) == 3
    assert replays == {False: 4}


def test_recurrent_state_survives_chunks_padding_forks_and_the_prefix_cache(machine, monkeypatch):
    made = machine.model("qwen3_5_text")
    prompt, tolerance = random_ids(24), TOLERANCES["float16"]
    params = SamplingParams(max_tokens=2, n=2, temperature=1e-3, ignore_eos=True, logprobs=0)
    with LLM(made.bundle, max_num_batched_tokens=12, max_num_seqs=3, kv_cache_tokens=128) as llm:
        steps = []
        monkeypatch.setattr(
            llm._backend, "run", lambda step, run=llm._backend.run: steps.append(step) or run(step)
        )
        for cached_tokens in (0, 16):
            steps.clear()
            (result,) = llm.generate([prompt], params)
            assert steps[0].positions[0] == cached_tokens
            for choice in result.choices:
                logprobs = [entry.logprob for entry in choice.logprobs]
                assert_greedy(made.model, prompt, choice.token_ids, logprobs, tolerance)


def test_fp8_cache(machine):
    if machine.arch in ("sm80", "sm86", "sm87"):
        pytest.skip(f"{machine.arch} has no FP8")
    made = machine.model()
    with LLM(made.bundle, kv_cache_dtype="fp8", **SMALL) as llm:
        assert_generates_as(llm, made.model, [random_ids(18)], new_tokens=3, tolerance=0.5)


def test_preemption_and_top_logprobs(machine):
    made = machine.model()
    prompts = [random_ids(15, seed) for seed in range(2)]
    params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=2)
    with LLM(made.bundle, max_num_seqs=2, kv_cache_tokens=48) as llm:
        for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
            (choice,) = result.choices
            logprobs = [entry.logprob for entry in choice.logprobs]
            assert_greedy(made.model, prompt, choice.token_ids, logprobs, TOLERANCES["float16"])
        assert llm._engine.load().preemptions
