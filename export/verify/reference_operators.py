"""NumPy versions of the operators in a TensorRT graph that ONNX's evaluator lacks or rounds differently."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

from ...trt_plugins.interface import ProductAttributes
from ...trt_plugins.packed_weights import PackedWeights
from ..graph.onnx_writer import DOMAIN, TENSORRT_DOMAIN
from ..tensors import Array
from .reference_delta_net import GatedDeltaNet
from .reference_products import fp4_codes_and_scales, packed_product

_POSITION_TERMS = 4  # among the inputs of PagedAttention that follow qkv


class Gemm(OpRun):
    """Sums in float32, as tensor cores do. NumPy would round to 16 bits after every term."""

    op_domain = ""

    def _run(self, x: Array, weight: Array, bias: Array | None = None, **attributes: Any) -> tuple[Array]:
        product = x.astype(np.float32) @ weight.astype(np.float32).T
        return ((product if bias is None else product + bias.astype(np.float32)).astype(x.dtype),)


class TRT_FP4DynamicQuantize(OpRun):
    op_domain = TENSORRT_DOMAIN

    def _run(self, x: Array, global_scale: Array, **attributes: Any) -> tuple[Array, Array]:
        return fp4_codes_and_scales(x, global_scale.item())


class PackedProduct(OpRun):
    op_domain = DOMAIN

    def _run(self, x: Array, *weights: Array, **attributes: Any) -> tuple[Array]:
        product = ProductAttributes(
            **{field.name: attributes[field.name] for field in fields(ProductAttributes)}
        )
        return (packed_product(x, PackedWeights(*weights), product).astype(x.dtype),)


class AllReduce(OpRun):
    """Gives one rank's term. The evaluator, which has all the ranks, puts their sum in its place."""

    op_domain = DOMAIN

    def _run(self, x: Array, **attributes: Any) -> tuple[Array]:
        return (x,)


class Experts(OpRun):
    """Its weights are in a file beside the graph, so the evaluator works it out with `stored_mixture`."""

    op_domain = DOMAIN

    def _run(self, *inputs: Array, **attributes: Any) -> tuple[Array]:
        raise NotImplementedError


class PagedAttention(OpRun):
    """Dense attention over a whole sequence, which needs no cache."""

    op_domain = DOMAIN

    def _run(self, qkv: Array, *inputs: Array, **attributes: Any) -> tuple[Array]:
        heads, kv_heads, head_dim = (attributes[name] for name in ("num_heads", "num_kv_heads", "head_dim"))
        by_head = qkv.astype(np.float32).reshape(len(qkv), -1, head_dim).swapaxes(0, 1)
        queries, keys, values = np.split(by_head, [heads, heads + kv_heads])
        position_terms = inputs[_POSITION_TERMS] if len(inputs) > _POSITION_TERMS else np.empty(0)
        if attributes["rotary_dim"]:
            queries, keys = (
                _rotated(each, position_terms, attributes["rotary_gain"]) for each in (queries, keys)
            )
        keys, values = (np.repeat(each, heads // kv_heads, axis=0) for each in (keys, values))

        scores = queries @ keys.swapaxes(1, 2) * attributes["scale"]
        if attributes["soft_cap"]:
            scores = np.tanh(scores / attributes["soft_cap"]) * attributes["soft_cap"]
        distances = np.subtract.outer(np.arange(len(qkv)), np.arange(len(qkv)))
        if attributes.get("bidirectional"):
            distances = np.abs(distances)
        if attributes["alibi"]:
            scores = scores - position_terms[:, None, None] * distances
        scores = np.where(
            (distances >= 0) & (distances < (attributes["window"] or len(qkv))), scores, -np.inf
        )
        has_sinks = len(inputs) > _POSITION_TERMS + bool(attributes["rotary_dim"] or attributes["alibi"])
        sinks = inputs[-1][:, None, None] if has_sinks else np.float32(-np.inf)
        peaks = np.maximum(scores.max(-1, keepdims=True), sinks)
        weights = np.exp(scores - peaks)
        mixed = weights / (weights.sum(-1, keepdims=True) + np.exp(sinks - peaks)) @ values
        return (mixed.swapaxes(0, 1).reshape(len(qkv), -1).astype(qkv.dtype),)


def _rotated(heads: Array, angles: Array, gain: float) -> Array:
    first, second, rest = np.split(heads, [angles.shape[1], 2 * angles.shape[1]], axis=-1)
    cosines, sines = np.cos(angles) * gain, np.sin(angles) * gain
    return np.concatenate([first * cosines - second * sines, second * cosines + first * sines, rest], axis=-1)


OPERATORS: list[type[OpRun]] = [
    Gemm,
    AllReduce,
    TRT_FP4DynamicQuantize,
    PackedProduct,
    Experts,
    GatedDeltaNet,
    PagedAttention,
]
