"""Emits the nodes through which the graphs of several ranks meet."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..model.matrix import Matrix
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

    def gathered(self, matrix: Matrix, product: Callable[[Matrix], str]) -> str:
        """Each rank multiplies by its share of the rows. With zeros around each part, their sum is the whole."""
        share = self._rank.width(matrix.outputs, "vocabulary")
        # Named apart, because a matrix is stored once under its name, and a tied embedding has all the rows.
        own = replace(matrix.rows(slice(share.start, share.stop)), name=f"{matrix.name}.share")
        margins = self._writer.constant([0, share.start, 0, share.whole - share.stop], np.int64)
        return self._target.all_reduce(self._writer.op("Pad", product(own), margins))

    def end(self, x: str) -> None:
        """The output of a rank with no LM head: one column, which keeps the last all-reduce in the graph."""
        self._target.to_float32(self._writer.columns(x, 0, 1))
