"""Writes a checkpoint's TensorRT graph without building an engine, and evaluates it."""

import numpy as np

from enginebox.export.checkpoint.config import read_config
from enginebox.export.checkpoint.locate import locate
from enginebox.export.options import ExportOptions
from enginebox.export.source_model import SourceModel
from enginebox.export.verify.compare import compare
from enginebox.export.verify.graph_evaluator import evaluate
from enginebox.runtime.backends.step import step_over
from enginebox.runtime.bundle.bundle import GRAPH, rank_file

from .checkpoints import random_ids
from .oracle import reference_logprobs


def write_tensorrt_graph(checkpoint, folder, target="tensorrt-rtx", gpu_arch="sm120", **options):
    folder.mkdir(exist_ok=True)
    model = SourceModel(locate(str(checkpoint)), read_config(checkpoint), ExportOptions(target, **options))
    model.write_graph(folder, gpu_arch)
    return folder / rank_file(GRAPH, 0, options.get("tensor_parallel_size", 1))


def graph_divergence(graph, model, length=30):
    """Any other ranks' graphs are found beside `graph`."""
    other_ranks = sorted(graph.parent.glob("model.rank*.onnx"))[1:]
    token_ids = random_ids(length)
    logits = evaluate(graph, step_over(token_ids, 0, length), other_ranks)
    assert logits.dtype == np.float32
    return compare(reference_logprobs(model, token_ids), logits).divergence
