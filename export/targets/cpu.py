"""The nodes of our own operators in ONNX Runtime. `cpu_panels.py` packs their weights."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ...runtime.backends.step import (
    ADAPTER_STRIP_WIDTH,
    ADAPTER_TABLE_NAME,
    ADAPTER_WEIGHTS_NAME,
    KV_PLACES_NAME,
    KV_POOL_NAME,
    state_pool_name,
)
from ..checkpoint.expert_weights import ExpertWeights, Router
from ..checkpoint.weights import Norm
from ..graph.onnx_writer import DOMAIN, OnnxWriter, element_type
from ..graph.target import Target
from ..model.matrix import Matrix
from ..model.spec import Activation
from .cpu_experts import store_experts
from .cpu_panels import PanelPacker, StoredTensor, panel_rows

Operands = tuple[list[str | None], dict[str, Any]]
"""Some of a node's inputs, and the attributes that say how to read them."""


class CpuTarget(Target):
    divides_lm_head = True

    def __init__(self, writer: OnnxWriter, dtype: str | None, is_float32: bool) -> None:
        """With no `dtype`, each weight keeps the type that it was stored in."""
        super().__init__(writer, np.float32)
        self._packer = PanelPacker(dtype, is_float32, self.widen)
        self._stored: dict[str, Operands] = {}

    def embedding(self, ids: str, table: Matrix) -> str:
        if table.scaling and table.scaling.input_order is not None:
            table = self.widen(table, "float32", "it is an embedding in act-order")
        inputs, attributes = self._operands(table, self._packer)
        return self.writer.op("Embedding", ids, *inputs, domain=DOMAIN, **attributes)

    def linear(
        self,
        x: str,
        matrix: Matrix,
        norm: Norm | None = None,
        activation: Activation | None = None,
        gated: bool = False,
        residual: str | None = None,
    ) -> str:
        return self._linear(
            x, matrix, self._operands(matrix, self._packer, gated), norm, activation, gated, residual
        )

    def normalise(self, x: str, norm: Norm) -> str:
        if norm.kind != "layer":
            return super().normalise(x, norm)
        parameters = self.norm_parameters(norm)
        return self.writer.op("LayerNorm", x, *parameters, domain=DOMAIN, epsilon=float(norm.epsilon))

    def exact_linear(self, x: str, matrix: Matrix, norm: Norm | None) -> str:
        as_stored = replace(self._packer, dtype=None, is_float32=True)
        return self._linear(x, matrix, self._operands(matrix, as_stored), norm)

    def route(self, x: str, router: Router, norm: Norm | None) -> tuple[str, str]:
        writer, routing = self.writer, router.routing
        vectors = [
            None if vector is None else writer.constant(vector, np.float32)
            for vector in (router.correction_bias, router.gain_factors)
        ]
        expert_ids, gains = writer.op_with_outputs(
            2,
            "Route",
            self.exact_linear(x, router.matrix, norm),
            *vectors,
            domain=DOMAIN,
            experts=router.matrix.outputs,
            top_k=routing.top_k,
            scoring=routing.scoring,
            renormalise=int(routing.renormalise),
            groups=routing.groups,
            top_groups=routing.top_groups,
        )
        return expert_ids, gains

    def experts(
        self,
        x: str,
        expert_ids: str,
        gains: str,
        weights: ExpertWeights,
        norm: Norm | None = None,
        residual: str | None = None,
    ) -> str:
        experts, clamp = weights.experts, weights.experts.clamp
        norm_inputs, norm_attributes = self._norm_operands(norm)
        return self.writer.op(
            "Experts",
            x,
            expert_ids,
            gains,
            *store_experts(self.writer, self._packer, weights),
            *norm_inputs,
            residual,
            domain=DOMAIN,
            width=weights.hidden_size,
            size=experts.size,
            activation=experts.activation,
            clamp_limit=float(clamp.limit) if clamp else 0.0,
            clamp_alpha=float(clamp.alpha) if clamp else 0.0,
            **norm_attributes,
        )

    def attention(
        self, inputs: list[str | None], attributes: dict[str, Any], sinks: str | None = None
    ) -> str:
        # Declared as bytes, so that its type and its layout can be chosen when serving.
        pool = self.writer.input(KV_POOL_NAME, np.uint8, ["planes", "blocks", "plane_bytes"])
        places = self.writer.input(KV_PLACES_NAME, np.int32, ["layers", 4])
        return self.writer.op("PagedAttention", *inputs, pool, sinks, places, domain=DOMAIN, **attributes)

    def state_inputs(self, layer: int) -> list[str]:
        pool = self.writer.input(state_pool_name(layer), np.float32, ["state_slot_count", f"state_{layer}"])
        return [*super().state_inputs(layer), pool]

    def delta_net(self, inputs: list[str], attributes: dict[str, Any]) -> str:
        return self.writer.op("GatedDeltaNet", *inputs, domain=DOMAIN, **attributes)

    def all_reduce(self, x: str) -> str:
        return self.writer.op("AllReduce", x, domain=DOMAIN)

    def full_attention(self, queries: str, keys: str, values: str, num_heads: int, head_dim: int) -> str:
        # ONNX Runtime's own operator works tile by tile. Standard nodes would hold 9 GB of scores for a large image.
        writer, width = self.writer, num_heads * head_dim
        batches = [writer.reshape(rows, 1, -1, width) for rows in (queries, keys, values)]
        attended = writer.op("MultiHeadAttention", *batches, domain="com.microsoft", num_heads=num_heads)
        return writer.reshape(attended, -1, width)

    def _linear(
        self,
        x: str,
        matrix: Matrix,
        operands: Operands,
        norm: Norm | None,
        activation: Activation | None = None,
        gated: bool = False,
        residual: str | None = None,
    ) -> str:
        inputs, attributes = operands
        norm_inputs, norm_attributes = self._norm_operands(norm)
        adapter_inputs, adapter_attributes = self._adapter_operands(matrix, gated)
        return self.writer.op(
            "Linear",
            self.columns_for(x, matrix),
            *inputs,
            *norm_inputs,
            residual,
            *adapter_inputs,
            domain=DOMAIN,
            width=matrix.outputs // 2 if gated else matrix.outputs,
            gated=int(gated),
            activation=activation or "none",
            **norm_attributes,
            **adapter_attributes,
            **attributes,
        )

    def _adapter_operands(self, matrix: Matrix, gated: bool) -> Operands:
        if not (self.adapters and matrix.origins):
            return [], {}
        table = self.writer.input(ADAPTER_TABLE_NAME, np.int32, ["adapters", "sites", 2])
        weights = self.writer.input(ADAPTER_WEIGHTS_NAME, np.float32, ["adapter_rows", ADAPTER_STRIP_WIDTH])
        site = self.adapters.add_site(matrix, panel_rows(matrix.outputs, gated).ravel())
        return [self.adapters.ids, table, weights], {"adapter_site": site}

    def _norm_operands(self, norm: Norm | None) -> Operands:
        if norm is None:
            return [None, None], {"norm": "none", "epsilon": 0.0}
        return list(self.norm_parameters(norm)), {"norm": norm.kind, "epsilon": float(norm.epsilon)}

    def _operands(self, matrix: Matrix, packer: PanelPacker, gated: bool = False) -> Operands:
        if matrix.name not in self._stored:  # a tied head finds the embedding here
            packed = packer.pack(matrix, gated)
            inputs = [
                self._weight(f"{matrix.name}.{role}", tensor) if tensor else None
                for role, tensor in packed.tensors.items()
            ]
            attributes = {
                "code": packed.code,
                "group_size": packed.group_size,
                "global_scale": packed.global_scale,
            }
            self._stored[matrix.name] = inputs, attributes
        return self._stored[matrix.name]

    def _weight(self, name: str, tensor: StoredTensor) -> str:
        return self.writer.weight_in_pieces(name, element_type(tensor.dtype), tensor.shape, tensor.pieces)
