"""Routing in standard ONNX operations. Each row is routed alone, and of equal scores the lower number wins."""

from __future__ import annotations

import numpy as np

from ..checkpoint.expert_weights import Router
from ..model.spec import Routing
from .onnx_writer import OnnxWriter

# Keeps the gains finite when every chosen sigmoid has underflowed.
_SMALLEST_SUM = 1e-20


def choose_experts(writer: OnnxWriter, logits: str, router: Router) -> tuple[str, str]:
    """From float32 logits to the chosen experts' numbers and gains."""
    op, routing = writer.op, router.routing
    scores = op("Softmax", logits, axis=-1) if routing.scoring == "softmax" else op("Sigmoid", logits)
    if router.correction_bias is None and routing.groups == 1:
        gains, ids = _top(writer, scores, routing.top_k)
    else:
        ranks = scores
        if router.correction_bias is not None:
            ranks = op("Add", scores, writer.constant([router.correction_bias], np.float32))
        if routing.groups > 1:
            ranks = _within_top_groups(writer, ranks, routing, router.matrix.outputs)
        _, ids = _top(writer, ranks, routing.top_k)
        gains = op("GatherElements", scores, ids, axis=1)

    if routing.renormalise:
        total = op("ReduceSum", gains, writer.constant([-1], np.int64), keepdims=1)
        gains = op("Div", gains, op("Add", total, writer.constant(_SMALLEST_SUM, np.float32)))
    if router.gain_factors is not None:
        gains = op("Mul", gains, op("Gather", writer.constant(router.gain_factors, np.float32), ids, axis=0))
    return writer.cast(ids, np.int32), gains


def _top(writer: OnnxWriter, values: str, count: int) -> list[str]:
    return writer.op_with_outputs(2, "TopK", values, writer.constant([count], np.int64), axis=-1)


def _within_top_groups(writer: OnnxWriter, ranks: str, routing: Routing, count: int) -> str:
    """The ranks, with the lowest float in place of those outside the row's best groups."""
    op, constant = writer.op, writer.constant
    by_group = writer.reshape(ranks, -1, routing.groups, count // routing.groups)
    best_two, _ = _top(writer, by_group, 2)
    _, top_groups = _top(
        writer, op("ReduceSum", best_two, constant([-1], np.int64), keepdims=0), routing.top_groups
    )
    group_of_expert = constant([[np.arange(count) // (count // routing.groups)]], np.int64)
    matches = op("Equal", writer.reshape(top_groups, -1, routing.top_groups, 1), group_of_expert)
    match_counts = op("ReduceSum", writer.cast(matches, np.float32), constant([1], np.int64), keepdims=0)
    is_allowed = op("Less", constant(0, np.float32), match_counts)
    return op("Where", is_allowed, ranks, constant(np.finfo(np.float32).min, np.float32))
