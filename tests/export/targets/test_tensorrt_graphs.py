"""TensorRT's builder checks no numbers, so its graph is evaluated beside transformers."""

from dataclasses import replace

import pytest
import torch

from enginebox.export.verify.compare import compare
from enginebox.export.verify.graph_evaluator import evaluate
from enginebox.runtime import EngineboxError
from enginebox.runtime.backends.step import step_over

from support.checkpoints import random_ids, save_checkpoint
from support.graphs import graph_divergence, write_tensorrt_graph
from support.oracle import reference_logprobs
from support.variants import VARIANTS


@pytest.mark.parametrize("variant", VARIANTS)
def test_float16_graph_matches_transformers(tmp_path, variant):
    model_type, changes = VARIANTS[variant]
    model = save_checkpoint(tmp_path, model_type, torch.float16, **changes)
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", dtype="float16")
    assert graph_divergence(graph, model) < 5e-5


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma3_text", "mpt"])
def test_bfloat16_graph_matches_transformers(tmp_path, model_type):
    model = save_checkpoint(tmp_path, model_type, torch.bfloat16)
    assert graph_divergence(write_tensorrt_graph(tmp_path, tmp_path / "gpu"), model) < 3e-3


def test_negated_positions_choose_the_long_frequencies(tmp_path):
    model_type, changes = VARIANTS["phi3-longrope"]
    model = save_checkpoint(tmp_path, model_type, torch.float16, **changes)
    token_ids = random_ids(50)
    step = step_over(token_ids, 0, 50)
    logits = evaluate(
        write_tensorrt_graph(tmp_path, tmp_path / "gpu"), replace(step, positions=-step.positions)
    )
    assert compare(reference_logprobs(model, token_ids), logits).divergence < 5e-5


def test_a_weight_too_large_for_float16_is_named(tmp_path):
    model = save_checkpoint(tmp_path)
    model.model.layers[1].mlp.down_proj.weight.data[0, 0] = 1e6
    model.save_pretrained(tmp_path)
    with pytest.raises(EngineboxError, match=r"layers\.1\.mlp\.down_proj.*bfloat16"):
        write_tensorrt_graph(tmp_path, tmp_path / "gpu")
