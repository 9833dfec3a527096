"""Engines whose experts are in a file of their own."""

import logging
import shutil

import pytest
import torch

pytest.importorskip("triton")

from enginebox.cli.models.forecast import bundle_facts
from enginebox.export import export
from enginebox.runtime import LLM, EngineboxError
from enginebox.runtime.bundle.bundle import EXPERTS, WEIGHTS, Bundle

from support import gpus
from support.checkpoints import random_ids, save_checkpoint
from support.oracle import assert_generates_as

TINY = {"max_num_seqs": 1, "max_model_len": 4, "kv_cache_tokens": 16}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    model = save_checkpoint(folder, "qwen3_moe", torch.float16, num_experts=3, num_experts_per_tok=2)
    with gpus.machine(tmp_path_factory) as machine:
        return model, export(folder, folder / "bundle", target=machine.target)


def test_it_passes_its_check_and_matches_transformers(plug_in, mixture, caplog):
    caplog.set_level(logging.INFO, "enginebox")
    (model, bundle), machine = mixture, plug_in(checks_engines=True)
    with LLM(bundle, **TINY) as llm:
        assert "passed its check" in caplog.text
        assert_generates_as(llm, model, [random_ids(2)], new_tokens=2, tolerance=0.03)
    assert machine.driver.launched["expert_product"] and machine.driver.calls["cuGraphLaunch"]
    assert machine.driver.held == 0


def test_its_experts_count_among_its_weights(mixture):
    bundle = Bundle.read(mixture[1])
    assert bundle_facts(bundle).weight_bytes == bundle.record(WEIGHTS).size + bundle.record(EXPERTS).size


def test_changed_experts_are_noticed(plug_in, mixture, tmp_path):
    plug_in()
    copy = shutil.copytree(mixture[1], tmp_path / "copy")
    with (copy / EXPERTS).open("r+b") as file:
        file.write(b"damage")
    with pytest.raises(EngineboxError, match=r"model\.experts has changed"):
        LLM(copy, **TINY)
