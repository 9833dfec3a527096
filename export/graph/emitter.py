"""What the decoder's graph asks of each kind of mixer and feed-forward."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from ..checkpoint.weights import Norm, Weights
from ..model.spec import Sublayer
from .target import Target

Kind = TypeVar("Kind", bound=Sublayer)


class Emitter(ABC, Generic[Kind]):
    """Writes the nodes of one kind of sublayer. A graph has one for all its layers, so they can share nodes."""

    def __init__(self, weights: Weights, target: Target) -> None:
        self._weights = weights
        self._target = target
        self._writer = target.writer

    @abstractmethod
    def emit(self, sublayer: Kind, layer: int, x: str, norm: Norm | None, residual: str | None) -> str:
        """Writes residual + sublayer(norm(x)), and returns its name. All three are [tokens, hidden].

        The norm and the residual are passed in so that a target can fuse them into the first and last products.
        """
