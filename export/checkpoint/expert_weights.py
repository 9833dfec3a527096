"""Reads a layer's router and experts, one expert at a time, in whichever layout the checkpoint has them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..model.expert_join import joined
from ..model.matrix import Matrix, stacked
from ..model.names import ExpertNames
from ..model.ranks import Share
from ..model.spec import Experts, Mlp, Routing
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
    """A layer's experts, or a rank's share of each. They may differ in their scales, zeros, order and even code."""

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
        values, hidden = self._hidden_values(expert), Share.of(self.hidden_size)
        if self._separate:
            parts = [self._module(name, expert, values, hidden) for name in self._separate[:2]]
            return joined(f"{self.name}.{expert}.gate+up", *parts)
        rows = Share.joined((values, values))
        if self._names.interleaved:
            rows = Share(
                rows.whole, 0, rows.size, np.concatenate([2 * values.indices, 2 * values.indices + 1])
            )
        return self._slice(self._fused[0], expert, rows, hidden)

    def down(self, expert: int) -> Matrix:
        shape = Share.of(self.hidden_size), self._hidden_values(expert)
        if self._separate:
            matrix = self._module(self._separate[2], expert, *shape)
        else:
            matrix = self._slice(self._fused[1], expert, *shape)
        return matrix if matrix.sources is None else _in_input_order(matrix, matrix.sources)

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
        sizes = (self._shared_values(mlp),) * len(mlp.input_sizes)
        parts = self.weights.input_projections(self.layer, modules, sizes, mlp.bias)
        return stacked(self.weights.name_in_layer(self.layer, "+".join(modules)), parts)

    def shared_output(self, mlp: Mlp) -> Matrix:
        module = self._names.shared_output
        return self.weights.layer_matrix(
            self.layer, module, self.hidden_size, self._shared_values(mlp), mlp.bias
        )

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

    def _hidden_values(self, expert: int) -> Share:
        module = self._separate[2].format(expert) if self._separate else self._fused[1]
        return self.weights.hidden_values(self.layer, module, self.experts.share or self.experts.size)

    def _shared_values(self, mlp: Mlp) -> Share:
        return self.weights.hidden_values(self.layer, self._names.shared_output, mlp.share or mlp.size)

    def _holds(self, module: str) -> bool:
        return self.weights.holds(self.weights.name_in_layer(self.layer, module))

    def _floats(self, module: str, outputs: int, biased: bool) -> Matrix:
        name = self.weights.name_in_layer(self.layer, module)
        matrix = self.weights.linear(name, outputs, self.hidden_size, biased)
        return matrix.widened("float32") if matrix.scaling else matrix

    def _module(self, module: str, expert: int, outputs: Share, inputs: Share) -> Matrix:
        name = module.format(expert)
        return self.weights.layer_matrix(
            self.layer, name, outputs, inputs, self.experts.bias, wide_inputs=True
        )

    def _slice(self, module: str, expert: int, outputs: Share, inputs: Share) -> Matrix:
        shape = self.experts.count, outputs.whole, inputs.whole
        stored = self.weights.fused_expert(self.layer, module, expert, shape, self.experts.bias)
        return self.weights.share_of(stored, outputs, inputs)


def _in_input_order(matrix: Matrix, sources: Array) -> Matrix:
    """Floats with a column for each input. Only a share that cuts through groups at odd places needs this."""
    plain = matrix.widened("float32")
    columns = np.argsort(sources)[np.count_nonzero(sources == 0) :]
    return replace(plain, values=plain.values[:, columns], sources=None)
