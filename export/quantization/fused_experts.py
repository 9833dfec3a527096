"""One expert's share of the tensors that hold a matrix of all a layer's experts."""

from __future__ import annotations

from dataclasses import dataclass

from ..tensors import Array, Tensors
from .stored_layer import StoredLayer


@dataclass(frozen=True)
class FusedExpert(StoredLayer):
    """Reads like a layer of its own. Each tensor's first axis runs over the experts."""

    expert: int
    experts: int
    transposed: bool
    """Whether the model keeps each expert's weights as [inputs, outputs]."""

    def tensor_name(self, suffix: str) -> str:
        return fused_name(self.tensors, self.name, suffix)

    def read(self, suffix: str, shape: tuple[int, ...] | None = None) -> Array:
        name = self.tensor_name(suffix)
        if self.tensors.shape(name) in ((), (1,)):  # one scale for all the experts
            return self.tensors.read(name, shape)
        # MXFP4's blocks and scales run along the inputs, whichever way the model keeps its weights.
        is_transposed = self.transposed and suffix not in ("blocks", "scales")
        if shape is None:
            shape = self.tensors.shape(name)[1:]
        elif is_transposed:
            shape = shape[::-1]
        part = self.tensors.read(name, (self.experts, *shape), index=self.expert)
        return part.T.copy() if is_transposed else part


def fused_name(tensors: Tensors, name: str, suffix: str) -> str:
    """A module's tensors follow a dot. A bare parameter's follow an underscore, and may leave out "weight"."""
    spellings = [f"{name}.{suffix}", f"{name}_{suffix}"]
    if suffix.startswith("weight"):
        spellings.append(name + suffix.removeprefix("weight"))
    return next((spelling for spelling in spellings if spelling in tensors), spellings[-1])
