"""Every family and switch gives transformers' logits: whole prompts, prompts in chunks, and decoding."""

import pytest
import torch

from enginebox.export import export
from enginebox.runtime import LLM

from support.checkpoints import random_ids, save_checkpoint
from support.oracle import assert_generates_as
from support.variants import VARIANTS


@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_transformers(tmp_path, variant):
    model_type, changes = VARIANTS[variant]
    model = save_checkpoint(tmp_path / "checkpoint", model_type, **changes)
    bundle = export(tmp_path / "checkpoint", tmp_path / "bundle")
    for step_tokens in (256, 11):
        with LLM(bundle, max_num_batched_tokens=step_tokens) as llm:
            assert_generates_as(llm, model, [random_ids(70), random_ids(5, seed=1)])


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
