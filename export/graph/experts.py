"""Emits a mixture of experts: its routing, the routed experts and the shared one."""

from __future__ import annotations

from ..checkpoint.expert_weights import ExpertWeights
from ..checkpoint.weights import Norm
from ..model.spec import Experts, Mlp
from .emitter import Emitter


class ExpertsEmitter(Emitter[Experts]):
    def emit(self, experts: Experts, layer: int, x: str, norm: Norm | None, residual: str | None) -> str:
        target, weights = self._target, ExpertWeights(self._weights, layer, experts)
        if experts.own_norms:
            return self._with_own_norms(weights, x, norm, residual)
        if experts.shared:
            residual = self._shared(weights, experts.shared, x, norm, residual)
        expert_ids, gains = target.route(x, weights.router(), norm)
        return target.experts(x, expert_ids, gains, weights, norm, residual)

    def _with_own_norms(self, weights: ExpertWeights, x: str, norm: Norm | None, residual: str | None) -> str:
        op, target, names = self._writer.op, self._target, self._weights.names.experts

        def added(term: str, after_norm: str, to: str | None) -> str:
            whole = target.all_reduce(term) if weights.experts.sums_over_ranks else term
            normalised = target.normalise(whole, weights.norm(after_norm))
            return op("Add", to, normalised) if to else normalised

        if mlp := weights.experts.shared:
            residual = added(self._shared(weights, mlp, x, norm, None), names.after_shared_norm, residual)
            if weights.experts.sums_over_ranks:
                # Ranks must meet in the same order, which only a dependency between the all-reduces ensures.
                x = op("Add", x, op("Mul", residual, target.scalar(0)))
        expert_ids, gains = target.route(x, weights.router(), weights.router_norm())
        routed = target.experts(x, expert_ids, gains, weights, weights.norm(names.routed_norm))
        return added(routed, names.after_routed_norm, residual)

    def _shared(
        self, weights: ExpertWeights, mlp: Mlp, x: str, norm: Norm | None, residual: str | None
    ) -> str:
        op, target = self._writer.op, self._target
        hidden = target.mlp_input(x, weights.shared_input(mlp), norm, mlp.activation, mlp.gated)
        if not weights.experts.shared_gate:
            return target.linear(hidden, weights.shared_output(mlp), residual=residual)
        output = target.linear(hidden, weights.shared_output(mlp))
        gate = op("Sigmoid", target.exact_linear(x, weights.shared_gate(), norm))
        gated = op("Mul", output, target.from_float32(gate))
        return op("Add", residual, gated) if residual else gated
