"""Everything that an engine does, over ranks on the CPU."""

import dataclasses
import os
import random
import signal

import numpy as np
import pytest
import torch

from enginebox.export import export
from enginebox.runtime import LLM, SamplingParams
from enginebox.runtime.backends.cpu import backend as cpu_backend

from support.checkpoints import VOCAB_SIZE, random_ids, save_checkpoint
from support.images import noise, official_prompt, reference_logprobs_after, user
from support.oracle import assert_generates_as

GREEDY = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0)
KINDS = [
    {"temperature": 0},
    {"temperature": 0.8, "repetition_penalty": 1.2},
    {"temperature": 0.8, "n": 3},
    {"use_beam_search": True, "n": 3},
    {"temperature": 0, "echo": True},
]


def test_a_seeded_mix_in_a_tiny_pool_gives_the_bits_of_solo_runs_and_the_tokens_of_transformers(
    tmp_path, monkeypatch
):
    # In bfloat16, so that the ranks also try the int16 cache together.
    model = save_checkpoint(tmp_path / "checkpoint", dtype=torch.bfloat16, num_key_value_heads=3)
    bundle = export(tmp_path / "checkpoint", tmp_path / "bundle", target="cpu", tensor_parallel_size=3)
    rng = random.Random(0)
    stems = [rng.choices(range(3, VOCAB_SIZE), k=10) * 5 for _ in range(3)]  # repeats make drafts
    prompts = [rng.choice(stems)[: rng.randint(1, 50)] for _ in range(20)]
    params = [
        SamplingParams(max_tokens=rng.randint(1, 24), logprobs=2, seed=seed, **KINDS[seed % len(KINDS)])
        for seed in range(len(prompts))
    ]
    with LLM(bundle, threads=3, enable_prefix_caching=False) as llm:
        alone = [llm.generate([prompt], own)[0] for prompt, own in zip(prompts, params, strict=True)]
        assert_generates_as(llm, model, [random_ids(30)], tolerance=0.01)

    options = {"kv_cache_tokens": 192, "max_num_batched_tokens": 23, "speculative_tokens": 4}
    with LLM(bundle, threads=3, **options) as llm:
        steps = []
        monkeypatch.setattr(
            llm._backend, "run", lambda step, run=llm._backend.run: steps.append(step) or run(step)
        )
        assert llm.generate(prompts, params) == alone
        assert llm._engine.load().preemptions and any(len(step.block_copies) for step in steps)


def test_images_in_chunks_and_from_the_prefix_cache(two_ranks):
    messages = [user("Look:", noise(40, 30), "and", noise(24, 24, seed=1))]
    with LLM(two_ranks.bundle, threads=2, max_num_batched_tokens=7) as llm:
        first, again = (llm.chat(messages, GREEDY).choices[0] for _ in range(2))
    prompt = official_prompt(two_ranks.checkpoint, messages)
    expected = reference_logprobs_after(two_ranks.model, prompt, first.token_ids)
    assert first == again and first.token_ids == expected.argmax(-1).tolist()
    np.testing.assert_allclose([entry.logprob for entry in first.logprobs], expected.max(-1), atol=5e-4)


def test_the_smallest_pool_is_taken_and_an_interrupt_leaves_the_ranks_in_step(two_ranks, monkeypatch):
    class Interrupted(cpu_backend.CpuBackend):
        interrupts = 0

        def __init__(self, bundle, options, ranks):
            super().__init__(bundle, dataclasses.replace(options, kv_cache_tokens=128), ranks)

        def run(self, step):
            # By now the other rank has been sent this step.
            if Interrupted.interrupts:
                Interrupted.interrupts -= 1
                os.kill(os.getpid(), signal.SIGINT)
            return super().run(step)

    monkeypatch.setattr(cpu_backend, "CpuBackend", Interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with LLM(two_ranks.bundle, threads=2, kv_cache_tokens=64) as llm:
            assert llm._backend.capacity.num_blocks == 4
            expected = llm.generate([random_ids(9)], GREEDY)
            Interrupted.interrupts = 1
            with pytest.raises(KeyboardInterrupt):
                llm.generate([random_ids(5, seed=1)], GREEDY)
            assert llm.generate([random_ids(9)], GREEDY) == expected
    finally:
        signal.signal(signal.SIGINT, before)
