"""Each build of the CPU operators that this processor can run is right, and independent of its batch."""

import pytest
import torch

from enginebox.export import export
from enginebox.runtime import LLM, EngineboxError, SamplingParams
from enginebox.runtime.backends.cpu.library import supported_instruction_sets
from enginebox.runtime.backends.cpu.machine import usable_cores, usable_memory

from support.checkpoints import random_ids, save_checkpoint
from support.oracle import assert_generates_as
from support.quantised import QUANTISED

# Between them: every format of weights and KV, norm, activation and kind of attention.
CHECKPOINTS = {
    "llama-float32": lambda folder: save_checkpoint(folder, head_dim=80),
    "gemma2-bfloat16": lambda folder: save_checkpoint(folder, "gemma2", torch.bfloat16),
    "mpt-float16": lambda folder: save_checkpoint(folder, "mpt", torch.float16),
    "opt-float32": lambda folder: save_checkpoint(folder, "opt"),
    **{kind: QUANTISED[kind] for kind in ("gptq-8-bit", "int4-asymmetric", "fp8-by-row", "nvfp4")},
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_every_build_equals_transformers_in_any_batch(tmp_path, monkeypatch, kind):
    model = CHECKPOINTS[kind](tmp_path)
    bundle = export(tmp_path, tmp_path / "bundle")
    prompts = [random_ids(length, length) for length in (1, 2, 7, 15, 16, 17, 33, 130)]
    params = SamplingParams(max_tokens=6, seed=0, ignore_eos=True, logprobs=2)
    for instruction_set in supported_instruction_sets():
        monkeypatch.setenv("ENGINEBOX_CPU_ISA", instruction_set)
        with LLM(bundle, enable_prefix_caching=False, threads=2) as llm:
            assert_generates_as(llm, model, prompts, tolerance=1e-2 if "16" in kind else 2e-4)
            together = llm.generate(prompts, params)
        for budget in (1, 2, 3, 5, 13):
            with LLM(bundle, max_num_batched_tokens=budget, threads=1) as llm:
                assert llm.generate(prompts, params) == together, (instruction_set, budget)


def test_an_instruction_set_that_cannot_run_is_refused(tiny_bundle, monkeypatch):
    monkeypatch.setenv("ENGINEBOX_CPU_ISA", "sve")
    with pytest.raises(EngineboxError, match="baseline"):
        LLM(tiny_bundle)


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "150000 100000", "memory.max": "1000000"},
        {
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1000000",
        },
    ],
)
def test_a_container_s_limits_are_respected(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (1, 1_000_000)
