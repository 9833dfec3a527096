"""Each build of the CPU operators that this processor can run is right, and independent of its batch."""

import json
import os
import shutil
import subprocess

import pytest
import torch

from enginebox.export import export, source_model
from enginebox.export.targets.cpu import CpuTarget
from enginebox.runtime import LLM, EngineboxError, SamplingParams
from enginebox.runtime.backends.cpu.library import supported_instruction_sets
from enginebox.runtime.backends.cpu.session import Session
from enginebox.runtime.util.machine import usable_cores, usable_memory

from support.checkpoints import random_ids, save_checkpoint
from support.oracle import assert_generates_as, assert_greedy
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


ON_ARM = """
import json, os, sys
from enginebox.runtime import LLM, SamplingParams
from enginebox.runtime.backends.cpu.library import supported_instruction_sets

def generate(bundle, instruction_set, **options):
    os.environ["ENGINEBOX_CPU_ISA"] = instruction_set
    with LLM(bundle, **options) as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0))
    return [(each.choices[0].token_ids, [entry.logprob for entry in each.choices[0].logprobs]) for each in results]

bundles, prompts = json.load(sys.stdin)
json.dump({name: [[generate(bundle, name), generate(bundle, name, max_num_batched_tokens=5)] for bundle in bundles]
           for name in supported_instruction_sets()}, sys.stdout)
"""


@pytest.mark.skipif("TEST_ARM_PYTHON" not in os.environ, reason=".ci/arm runs this")
def test_the_builds_for_arm_equal_transformers_in_any_batch(tmp_path):
    makers = CHECKPOINTS | {
        "recurrent": lambda folder: save_checkpoint(folder, "qwen3_5_text"),
        "experts": lambda folder: save_checkpoint(folder, "gpt_oss"),
    }
    models = {kind: make(tmp_path / kind) for kind, make in makers.items()}
    bundles = [str(export(tmp_path / kind, tmp_path / kind / "bundle")) for kind in makers]
    prompts = [random_ids(length, length) for length in (1, 7, 33)]
    command = [os.environ["TEST_ARM_PYTHON"], "-c", ON_ARM]
    said = json.loads(subprocess.check_output(command, input=json.dumps([bundles, prompts]).encode()))
    assert list(said) == ["dotprod", "baseline"]
    for of_each_bundle in said.values():
        for kind, (together, in_chunks) in zip(makers, of_each_bundle, strict=True):
            assert together == in_chunks, kind
            for prompt, reply in zip(prompts, together, strict=True):
                assert_greedy(models[kind], prompt, *reply, tolerance=1e-2 if "16" in kind else 2e-4)


@pytest.mark.parametrize(
    "kind", ["gptq-8-bit", "gptq-v2-act-order", "gptq-symmetric-by-row", "quantize-int8", "quantize-int4"]
)
def test_the_integer_kernel_agrees_with_the_float_one_in_any_batch(tmp_path, monkeypatch, kind):
    """A float32 bundle gets the float kernel. The same scales and KV cache leave only the inputs' rounding."""
    if kind in QUANTISED:
        QUANTISED[kind](tmp_path)
    else:
        save_checkpoint(tmp_path, hidden_size=48, intermediate_size=144, tie_word_embeddings=True)
    options = {} if kind in QUANTISED else {"quantize": kind.removeprefix("quantize-")}
    exact = export(tmp_path, tmp_path / "exact", **options)
    monkeypatch.setattr(source_model, "CpuTarget", lambda writer, dtype, _: CpuTarget(writer, dtype, False))
    fast = export(tmp_path, tmp_path / "fast", **options)
    assert (
        b"-pairs" in (fast / "model.onnx").read_bytes()
        and b"-pairs" not in (exact / "model.onnx").read_bytes()
    )

    prompts = [random_ids(length, length) for length in (2, 7, 33, 130)]
    params = SamplingParams(max_tokens=0, echo=True, logprobs=0)

    def scores(bundle, **options):
        with LLM(bundle, threads=1, **options) as llm:
            results = llm.generate(prompts, params)
        return [entry.logprob for result in results for entry in result.choices[0].logprobs[1:]]

    expected = scores(exact)
    for instruction_set in supported_instruction_sets():
        monkeypatch.setenv("ENGINEBOX_CPU_ISA", instruction_set)
        together = scores(fast)
        assert together == pytest.approx(expected, abs=4e-3)
        assert all(scores(fast, max_num_batched_tokens=budget) == together for budget in (1, 2, 3, 5, 13))


def test_a_weight_code_that_the_operators_lack_is_refused_by_name(tiny_bundle, tmp_path):
    graph = shutil.copytree(tiny_bundle, tmp_path / "bundle") / "model.onnx"
    graph.write_bytes(graph.read_bytes().replace(b"none", b"int3"))
    with pytest.raises(EngineboxError, match=r"int3.*export the model again"):
        Session(graph, graph.with_suffix(".weights"), "baseline", threads=3)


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
