"""Emits the nodes through which the graphs of several ranks meet."""

from __future__ import annotations

from collections.abc import Callable

from ..model.ranks import Rank
from .target import Target


class RankLinks:
    def __init__(self, rank: Rank, target: Target) -> None:
        self._rank = rank
        self._target = target
        self._writer = target.writer

    def total(self, term: str, residual: str | None) -> str:
        """The sum of all ranks' terms. The residual is added last, so that 16 bits round it only once."""
        total = self._target.all_reduce(term)
        return self._writer.op("Add", residual, total) if residual else total

    def broadcast(self, emit: Callable[[], str], width: int) -> str:
        """[tokens, width], which rank 0 alone computes. So only it needs the token ids, images and embedding."""
        if self._rank.count == 1:
            return emit()
        return self._target.all_reduce(emit() if self._rank.index == 0 else self._target.zeros(width))

    def end(self, x: str) -> None:
        """The output of a rank with no LM head: one column, which keeps the last all-reduce in the graph."""
        self._target.to_float32(self._writer.columns(x, 0, 1))
