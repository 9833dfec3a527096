"""Every family and switch gives transformers' logits: whole prompts, prompts in chunks, and decoding."""

import pytest
import torch

from enginebox.export import export
from enginebox.runtime import LLM, SamplingParams

from support.checkpoints import random_ids, save_checkpoint
from support.oracle import assert_exports_as, assert_generates_as, assert_greedy
from support.variants import VARIANTS


@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_transformers(tmp_path, variant):
    model_type, changes = VARIANTS[variant]
    model = save_checkpoint(tmp_path / "checkpoint", model_type, **changes)
    bundle = export(tmp_path / "checkpoint", tmp_path / "bundle")
    for step_tokens in (256, 11):
        with LLM(bundle, max_num_batched_tokens=step_tokens) as llm:
            assert_generates_as(llm, model, [random_ids(70), random_ids(5, seed=1)])


TUNED_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
TUNED_YARN |= {"beta_fast": 2.0, "beta_slow": 0.25, "attention_factor": 1.4}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen3", {"rms_norm_eps": 0.01, "attention_bias": True, "rope_parameters": TUNED_YARN}),
        ("gemma2", {"final_logit_softcapping": 2.0, "attention_bias": True}),
        ("gpt2", {"layer_norm_epsilon": 0.01, "scale_attn_weights": False}),
        ("gpt_neox", {"layer_norm_eps": 0.01, "attention_bias": False}),
        ("opt", {"enable_bias": False, "_remove_final_layer_norm": True}),
        ("bloom", {"layer_norm_epsilon": 0.01}),
        ("mpt", {"layer_norm_epsilon": 0.01}),
    ],
)
def test_settings_that_are_usually_left_at_their_defaults_are_followed(tmp_path, model_type, changes):
    assert_exports_as(tmp_path, save_checkpoint(tmp_path, model_type, **changes))


def test_longrope_switches_frequencies_at_the_token_where_transformers_does(tmp_path):
    model_type, changes = VARIANTS["phi3-longrope"]
    model = save_checkpoint(tmp_path / "checkpoint", model_type, **changes)
    short_length = model.config.original_max_position_embeddings
    prompts = [random_ids(short_length + extra) for extra in (-2, 0, 1)]
    params = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True, logprobs=0)
    with LLM(export(tmp_path / "checkpoint", tmp_path / "bundle"), threads=1) as llm:
        results = llm.generate(prompts, params)
    for prompt, result in zip(prompts, results, strict=True):
        (choice,) = result.choices
        # One pass for each token, since transformers picks the frequencies by the length of its input.
        for index, entry in enumerate(choice.logprobs):
            assert_greedy(model, prompt + choice.token_ids[:index], [entry.token_id], [entry.logprob], 2e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_stay_16_bit_and_only_float32_is_closer(tmp_path, dtype):
    model = save_checkpoint(tmp_path / "checkpoint", dtype=dtype, hidden_size=192, tie_word_embeddings=True)
    bundle = export(tmp_path / "checkpoint", tmp_path / "bundle")
    stored = (tmp_path / "checkpoint/model.safetensors").stat().st_size
    assert (bundle / "model.weights").stat().st_size < 1.15 * stored
    with LLM(export(tmp_path / "checkpoint", tmp_path / "wide", dtype="float32")) as llm:
        assert_generates_as(llm, model, [random_ids(40)])
    with LLM(bundle) as llm:
        assert_generates_as(llm, model, [random_ids(40)], tolerance=0.01)
