"""The parts of a graph that depend on where it will run: embeddings, linear layers and attention.

Methods take and return the names of ONNX values. `export/targets/` has a subclass for each backend.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ...runtime.backends.step import STATE_SLOTS_NAME
from ..checkpoint.expert_weights import ExpertWeights, Router
from ..checkpoint.weights import Norm
from ..model.matrix import Matrix
from ..model.spec import Activation
from .adapter_room import AdapterRoom
from .onnx_writer import OnnxWriter
from .routing import choose_experts


class Target(ABC):
    divides_lm_head = False
    """Whether each rank computes a share of the logits. That pays where sending them to rank 0 is cheap."""

    def __init__(self, writer: OnnxWriter, activation_type: Any) -> None:
        self.writer = writer
        self.activation_type = activation_type
        self.adapters: AdapterRoom | None = None
        """If this is set, each product that has a module of the checkpoint in it gets a term for LoRA adapters."""
        self.widened: dict[str, list[int]] = {}
        """For each reason why quantised matrices had to be stored as floats, the bytes that each one grew by."""

    @abstractmethod
    def embedding(self, ids: str, table: Matrix) -> str: ...

    @abstractmethod
    def linear(
        self,
        x: str,
        matrix: Matrix,
        norm: Norm | None = None,
        activation: Activation | None = None,
        gated: bool = False,
        residual: str | None = None,
    ) -> str:
        """residual + activation(norm(x) W' + bias). When gated, the first half of the outputs gates the second."""

    @abstractmethod
    def attention(
        self, inputs: list[str | None], attributes: dict[str, Any], sinks: str | None = None
    ) -> str:
        """A PagedAttention node, with whatever this target needs to reach the KV pool."""

    @abstractmethod
    def delta_net(self, inputs: list[str], attributes: dict[str, Any]) -> str:
        """A GatedDeltaNet node."""

    @abstractmethod
    def all_reduce(self, x: str) -> str:
        """The sum of `x`, which is [rows, width], over all ranks. Every rank gets the same bits."""

    @abstractmethod
    def experts(
        self,
        x: str,
        expert_ids: str,
        gains: str,
        weights: ExpertWeights,
        norm: Norm | None = None,
        residual: str | None = None,
    ) -> str:
        """residual + the sum over j of gains[:, j] * expert(expert_ids[:, j], norm(x)), added up in that order."""

    def route(self, x: str, router: Router, norm: Norm | None) -> tuple[str, str]:
        """Each row's experts in int32 and their gains in float32, both [rows, top_k]."""
        return choose_experts(self.writer, self.exact_linear(x, router.matrix, norm), router)

    def exact_linear(self, x: str, matrix: Matrix, norm: Norm | None) -> str:
        """norm(x) W' + bias in float32, for a small matrix of floats whose outputs decide something."""
        writer = self.writer
        x = self.to_float32(self.normalise(x, norm) if norm else x)
        weight = writer.weight(f"{matrix.name}.weight", matrix.values.astype(np.float32))
        bias = None if matrix.bias is None else writer.weight(f"{matrix.name}.bias", matrix.bias)
        return writer.op("Gemm", x, weight, bias, transB=1)

    def state_inputs(self, layer: int) -> list[str]:
        """The last inputs of a recurrent layer's node: each sequence's slots, and what leads to the state pool."""
        return [self.writer.input(STATE_SLOTS_NAME, np.int32, ["sequences", 2])]

    def full_attention(self, queries: str, keys: str, values: str, num_heads: int, head_dim: int) -> str:
        """Every row attends to every row, with no cache. All are [rows, num_heads * head_dim]."""
        writer, op = self.writer, self.writer.op

        def by_head(rows: str, order: list[int]) -> str:
            return op("Transpose", writer.reshape(rows, 1, -1, num_heads, head_dim), perm=order)

        # TensorRT knows this pattern, and fuses it into a kernel that never stores the scores.
        scaled = op("Mul", by_head(queries, [0, 2, 1, 3]), self.scalar(head_dim**-0.5))
        weights = op("Softmax", op("MatMul", scaled, by_head(keys, [0, 2, 3, 1])), axis=-1)
        mixed = op("MatMul", weights, by_head(values, [0, 2, 1, 3]))
        return writer.reshape(op("Transpose", mixed, perm=[0, 2, 1, 3]), -1, num_heads * head_dim)

    def mlp_input(
        self, x: str, matrices: list[Matrix], norm: Norm | None, activation: Activation, gated: bool
    ) -> str:
        """An MLP's hidden activations. The gate and up are one matrix, or two if they are quantised differently."""
        first, *separate_up = matrices
        hidden = self.linear(x, first, norm, activation, gated and not separate_up)
        return self.writer.op("Mul", hidden, self.linear(x, separate_up[0], norm)) if separate_up else hidden

    def columns_for(self, x: str, matrix: Matrix) -> str:
        """The inputs as the matrix's columns read them."""
        if matrix.sources is None:
            return x
        writer = self.writer
        after_a_zero = writer.op("Pad", x, writer.constant([0, 1, 0, 0], np.int64))
        return writer.op(
            "Gather", after_a_zero, writer.weight(f"{matrix.name}.columns", matrix.sources), axis=1
        )

    def widen(self, matrix: Matrix, dtype: str, reason: str) -> Matrix:
        """Turns a quantised matrix that this target cannot use into floats, and notes the cost for a warning."""
        plain = matrix.widened(dtype)
        packed_bytes = matrix.values.size // (2 if matrix.code in ("int4", "fp4") else 1)
        self.widened.setdefault(f"to {dtype}, because {reason}", []).append(
            plain.values.nbytes - packed_bytes
        )
        return plain

    def scalar(self, value: float) -> str:
        return self.writer.constant(value, self.activation_type)

    def zeros(self, width: int) -> str:
        """[tokens, width]"""
        writer = self.writer
        column = writer.reshape(writer.cast("token_ids", np.float32), -1, 1)
        return self.from_float32(writer.op("Mul", column, writer.constant(np.zeros((1, width)), np.float32)))

    def to_float32(self, x: str) -> str:
        return x if self.activation_type == np.float32 else self.writer.cast(x, np.float32)

    def from_float32(self, x: str) -> str:
        return x if self.activation_type == np.float32 else self.writer.cast(x, self.activation_type)

    def norm_parameters(self, norm: Norm) -> tuple[str, str | None]:
        weight = self.writer.weight(f"{norm.name}.weight", norm.weight)
        return weight, None if norm.bias is None else self.writer.weight(f"{norm.name}.bias", norm.bias)

    def normalise(self, x: str, norm: Norm) -> str:
        """A norm in standard operations, computed in float32."""
        op, constant = self.writer.op, self.writer.constant
        weight, bias = self.norm_parameters(norm)
        x = self.to_float32(x)
        if norm.kind == "layer":
            return self.from_float32(
                op("LayerNormalization", x, weight, bias, axis=-1, epsilon=float(norm.epsilon))
            )
        mean_square = op("ReduceMean", op("Mul", x, x), constant([-1], np.int64), keepdims=1)
        root = op("Sqrt", op("Add", mean_square, constant(norm.epsilon, np.float32)))
        return self.from_float32(op("Mul", op("Div", x, root), weight))
