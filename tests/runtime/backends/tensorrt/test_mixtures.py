"""Engines whose experts are in a file of their own."""

import logging

import torch

from enginebox.export import export
from enginebox.runtime import LLM

from support.checkpoints import random_ids, save_checkpoint
from support.oracle import assert_generates_as


def test_a_mixture_passes_its_check_and_matches_transformers(plug_in, tmp_path, caplog):
    caplog.set_level(logging.INFO, "enginebox")
    machine = plug_in(checks_engines=True)
    model = save_checkpoint(tmp_path, "glm4_moe", torch.float16)
    bundle = export(tmp_path, tmp_path / "bundle", target=machine.target)
    with LLM(bundle, max_num_seqs=1, max_model_len=8, kv_cache_tokens=16) as llm:
        assert "passed its check" in caplog.text
        assert_generates_as(llm, model, [random_ids(5)], new_tokens=2, tolerance=0.03)
