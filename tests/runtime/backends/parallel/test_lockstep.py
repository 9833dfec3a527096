"""Ranks on the CPU. tests/runtime/engine/test_scheduling.py mixes the engine's features over them."""

import dataclasses
import os
import signal

import numpy as np
import pytest
import torch

from enginebox.export import export
from enginebox.runtime import LLM, SamplingParams
from enginebox.runtime.backends.cpu import backend as cpu_backend

from support.checkpoints import random_ids, save_checkpoint
from support.images import noise, official_prompt, reference_logprobs_after, user
from support.oracle import assert_generates_as

GREEDY = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0)


def test_three_ranks_give_transformers_tokens_and_the_same_bits_in_any_batch(tmp_path):
    # In bfloat16, so that the ranks also try the int16 cache together.
    model = save_checkpoint(tmp_path / "checkpoint", dtype=torch.bfloat16, num_key_value_heads=3)
    bundle = export(tmp_path / "checkpoint", tmp_path / "bundle", target="cpu", tensor_parallel_size=3)
    prompts = [random_ids(length, seed=length) for length in (30, 1, 17)]
    with LLM(bundle, threads=3, max_num_batched_tokens=23, enable_prefix_caching=False) as llm:
        assert_generates_as(llm, model, prompts, new_tokens=4, tolerance=0.01)
        assert llm.generate(prompts, GREEDY) == [llm.generate([prompt], GREEDY)[0] for prompt in prompts]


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
