"""The file of experts that export writes for TensorRT, evaluated with its graph beside transformers."""

import pytest
import torch

from support.checkpoints import MIXTURES, save_checkpoint
from support.graphs import graph_divergence, write_tensorrt_graph


@pytest.mark.parametrize(("model_type", "ranks"), [*((name, 1) for name in MIXTURES), ("gpt_oss", 2)])
def test_every_family_matches_transformers(tmp_path, model_type, ranks):
    model = save_checkpoint(tmp_path, model_type, torch.float16, with_tokenizer=False)
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", dtype="float16", tensor_parallel_size=ranks)
    assert graph_divergence(graph, model, length=10) < 5e-5
