"""A real draft model beside a real model, through the command and through Python."""

import json
import shutil

import pytest

from enginebox.export import export
from enginebox.runtime import LLM, EngineboxError, SamplingParams

from support.checkpoints import save_checkpoint
from support.command import serving

PROMPTS = [[5, 6, 7], list(range(3, 40))]


@pytest.fixture
def eager_to_draft(monkeypatch):
    """Tiny models are all as quick as each other, so drafts would never pay."""
    monkeypatch.setattr("enginebox.runtime.engine.drafts.draft_model._CATCH_UP_SHARE", float("inf"))
    payoff = "enginebox.runtime.engine.drafts.payoff.Payoff"
    monkeypatch.setattr(f"{payoff}.plan", lambda self, rates, longest: len(rates))
    monkeypatch.setattr(f"{payoff}._best_count", lambda self, chances, are_made: len(chances))


def generated(model, params, **options):
    with LLM(model, **options) as llm:
        results = llm.generate(PROMPTS, params)
        return [result.choices for result in results], llm._engine.load().drafts


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_drafts_change_no_bit_of_the_output(tiny_llama, eager_to_draft, temperature):
    params = SamplingParams(max_tokens=40, temperature=temperature, seed=3, logprobs=2, ignore_eos=True)
    expected, _ = generated(tiny_llama.bundle, params)
    choices, counts = generated(tiny_llama.bundle, params, speculative_model=tiny_llama.bundle)
    assert choices == expected and counts.tokens > 50
    assert counts.accepted == counts.tokens or temperature


def test_a_recurrent_checkpoint_drafts_for_ranks(tiny_llama, eager_to_draft, tmp_path):
    save_checkpoint(tmp_path / "small", "qwen3_5_text")
    ranks = export(tiny_llama.checkpoint, tmp_path / "ranks", tensor_parallel_size=2)
    params = SamplingParams(max_tokens=20, temperature=0, logprobs=0, ignore_eos=True)
    choices, counts = generated(ranks, params, speculative_model=tmp_path / "small")
    assert choices == generated(ranks, params)[0] and counts.tokens > counts.accepted


def test_a_model_drafts_for_itself_on_tensorrt(machine, eager_to_draft, tiny_llama, tmp_path):
    bundle = export(tiny_llama.checkpoint, tmp_path / "bundle", target=machine.target, dtype="float16")
    small = {"max_num_seqs": 4, "kv_cache_tokens": 64, "max_model_len": 64, "skip_engine_check": True}
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)

    def tokens(**options):
        with LLM(bundle, **small, **options) as llm:
            return llm.generate(PROMPTS[:1], params)[0].choices[0].token_ids, llm._engine.load().drafts

    token_ids, counts = tokens(speculative_model=bundle, speculative_tokens=3)
    assert token_ids == tokens()[0] and counts.accepted == counts.tokens >= 3


def test_vllms_flag_serves_a_draft_model_and_its_metrics(tiny_bundle):
    config = json.dumps({"model": str(tiny_bundle), "num_speculative_tokens": 3})
    with serving(tiny_bundle, "--speculative-config", config) as server:
        assert server.complete([5, 6], max_tokens=8, ignore_eos=True)["usage"]["completion_tokens"] == 8
        page = server.http.get("/metrics").text
        assert "no effect" not in server.log and "ERROR" not in server.log
    for name in ("drafts", "draft_tokens", "accepted_tokens"):
        assert f"\nvllm:spec_decode_num_{name}_total{{" in page


def test_what_cannot_draft_is_refused_by_name(tiny_llama, tiny_retrievers, tmp_path):
    other = shutil.copytree(tiny_llama.checkpoint, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    refusals = {
        export(other, tmp_path / "bundle"): "has another vocabulary",
        export(tiny_llama.checkpoint, tmp_path / "ranks", tensor_parallel_size=2): "has several ranks",
        tiny_retrievers.embedder: "does not generate text",
        tmp_path / "missing": "missing",
    }
    for draft, words in refusals.items():
        with pytest.raises(EngineboxError, match=f"The speculative model cannot be used.*{words}"):
            LLM(tiny_llama.bundle, speculative_model=draft)
