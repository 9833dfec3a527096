"""Evaluates a TensorRT bundle's graph in NumPy, for one sequence. It checks the graph where no engine can run."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from ..runtime.step import INPUT_NAMES, PICTURE_ROWS_NAME, Step
from .reference_operators import OPERATORS
from .tensors import Array


def evaluate(graph: Path, step: Step) -> Array:
    """`step` must hold one sequence, whole."""
    model = onnx.load(graph)
    feed = {name: getattr(step, name) for name in INPUT_NAMES}
    for declared in model.graph.input:
        if declared.name == PICTURE_ROWS_NAME:
            no_rows = np.zeros((1, declared.type.tensor_type.shape.dim[1].dim_value), np.float32)
            feed[PICTURE_ROWS_NAME] = no_rows if step.picture_rows is None else step.picture_rows
    evaluator = ReferenceEvaluator(model, new_ops=OPERATORS)
    with np.errstate(over="ignore"):  # a sigmoid's exponential may overflow, harmlessly
        return evaluator.run(None, feed)[0]  # type: ignore[index]
