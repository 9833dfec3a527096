"""Reads a layer's router and experts, one expert at a time, in whichever layout the checkpoint has them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..model.expert_join import joined
from ..model.matrix import Matrix, stacked
from ..model.spec import ExpertNames, Experts, Mlp, Routing
from ..tensors import Array
from .weights import Norm, Weights


@dataclass(frozen=True)
class Router:
    routing: Routing
    matrix: Matrix
    """Always floats: --quantize leaves it alone, since a small error here changes which experts run."""
    correction_bias: Array | None  # [experts], float32
    gain_factors: Array | None  # [experts], float32: the routing's scale times each expert's own


@dataclass(frozen=True)
class ExpertWeights:
    """Each call reads from disk. Experts of one layer may differ in their scales, zeros, order and even code."""

    weights: Weights
    layer: int
    experts: Experts

    @property
    def name(self) -> str:
        return self.weights.name_in_layer(self.layer, "experts")

    @property
    def hidden_size(self) -> int:
        return self.weights.hidden_size

    def gate_up(self, expert: int) -> Matrix:
        """The gate's outputs, and then the up projection's."""
        size = self.experts.size
        if self._separate:
            parts = [self._module(name, expert, size, self.hidden_size) for name in self._separate[:2]]
            return joined(f"{self.name}.{expert}.gate+up", *parts)
        matrix = self._slice(self._fused[0], expert, 2 * size, self.hidden_size)
        if self._names.interleaved:
            matrix = matrix.rows(np.arange(2 * size).reshape(size, 2).T.ravel())
        return matrix

    def down(self, expert: int) -> Matrix:
        shape = self.hidden_size, self.experts.size
        if self._separate:
            return self._module(self._separate[2], expert, *shape)
        return self._slice(self._fused[1], expert, *shape)

    def router(self) -> Router:
        names, routing, count = self._names, self.experts.routing, self.experts.count
        module = next(filter(self._holds, names.router), names.router[0])
        correction_bias = factors = None
        if routing.correction_bias:
            correction_bias = self.weights.layer_vector(self.layer, names.correction_bias, count)
        if routing.expert_scales:
            factors = self.weights.layer_vector(self.layer, names.expert_scales, count) * routing.scale
        elif routing.scale != 1:
            factors = np.full(count, routing.scale, np.float32)
        return Router(routing, self._floats(module, count, routing.bias), correction_bias, factors)

    def router_norm(self) -> Norm:
        scale = self.weights.layer_vector(self.layer, self._names.router_scale, self.hidden_size)
        name = self.weights.name_in_layer(self.layer, self._names.router_scale)
        weight = scale * np.float32(self.hidden_size**-0.5)
        return replace(self.norm(self._names.routed_norm), name=name, weight=weight)

    def norm(self, module: str) -> Norm:
        return self.weights.norm(module, self.layer)

    def shared_input(self, mlp: Mlp) -> list[Matrix]:
        modules = self._names.shared_input
        parts = self.weights.input_projections(self.layer, modules, mlp.input_sizes, mlp.bias)
        return stacked(self.weights.name_in_layer(self.layer, "+".join(modules)), parts)

    def shared_output(self, mlp: Mlp) -> Matrix:
        module = self._names.shared_output
        return self.weights.layer_matrix(self.layer, module, self.hidden_size, mlp.size, mlp.bias)

    def shared_gate(self) -> Matrix:
        return self._floats(self._names.shared_gate, 1, biased=False)

    @property
    def _names(self) -> ExpertNames:
        return self.weights.names.experts

    @cached_property
    def _separate(self) -> tuple[str, str, str] | None:
        return next((names for names in self._names.separate if self._holds(names[0].format(0))), None)

    @cached_property
    def _fused(self) -> tuple[str, str]:
        return next((names for names in self._names.fused if self._holds(names[0])), self._names.fused[0])

    def _holds(self, module: str) -> bool:
        return self.weights.holds(self.weights.name_in_layer(self.layer, module))

    def _floats(self, module: str, outputs: int, biased: bool) -> Matrix:
        name = self.weights.name_in_layer(self.layer, module)
        matrix = self.weights.linear(name, outputs, self.hidden_size, biased)
        return matrix.widened("float32") if matrix.scaling else matrix

    def _module(self, module: str, expert: int, outputs: int, inputs: int) -> Matrix:
        name = module.format(expert)
        return self.weights.layer_matrix(
            self.layer, name, outputs, inputs, self.experts.bias, wide_inputs=True
        )

    def _slice(self, module: str, expert: int, outputs: int, inputs: int) -> Matrix:
        shape = self.experts.count, outputs, inputs
        return self.weights.fused_expert(self.layer, module, expert, shape, self.experts.bias)
