"""How heads and widths are divided among the ranks of tensor parallelism."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...runtime.errors import EngineboxError
from ..tensors import Array

# Widths that are multiples of this keep the CPU's integer layouts, and suit tensor cores in every type.
_FAST_MULTIPLE = 32


class IndivisibleError(EngineboxError):
    """Something in the model cannot be divided among this many ranks. The message is a clause that says what."""


@dataclass(frozen=True)
class Share:
    """The elements `start` to `stop` of an axis that is `whole` long in the checkpoint."""

    whole: int
    start: int
    stop: int
    order: Array | None = field(default=None, compare=False)
    """If given, the share is `order[start:stop]`."""

    @classmethod
    def of(cls, axis: Axis) -> Share:
        return axis if isinstance(axis, Share) else cls(axis, 0, axis)

    @classmethod
    def joined(cls, axes: Sequence[Axis]) -> Share:
        """Of axes that are stored end to end, as in a fused matrix."""
        shares = [cls.of(axis) for axis in axes]
        if all(share.is_whole for share in shares):
            return cls.of(sum(share.whole for share in shares))
        whole, indices = 0, []
        for share in shares:
            indices.append(whole + share.indices)
            whole += share.whole
        order = np.concatenate(indices)
        return cls(whole, 0, len(order), order)

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def is_whole(self) -> bool:
        return self.size == self.whole and self.order is None

    @property
    def indices(self) -> Array:
        return np.arange(self.start, self.stop) if self.order is None else self.order[self.start : self.stop]

    def times(self, factor: int) -> Share:
        """From a share of the heads to a share of their elements."""
        assert self.order is None
        return Share(self.whole * factor, self.start * factor, self.stop * factor)

    def in_order(self, order: Array | None) -> Share:
        return replace(self, order=order)


Axis = int | Share
"""One dimension of a weight: its length, or a rank's share of it."""


@dataclass(frozen=True)
class Rank:
    index: int = 0
    count: int = 1
    group_size: int = 1
    """How many columns of a quantised matrix share a scale. Widths are divided between such groups."""

    def heads(self, count: int, what: str) -> Share:
        """An equal share. `what` names them in a refusal."""
        if count % self.count:
            raise IndivisibleError(f"its {count} {what} cannot be divided equally among {self.count} ranks")
        each = count // self.count
        return Share(count, self.index * each, (self.index + 1) * each)

    def shared_heads(self, count: int, what: str) -> Share:
        """For heads that each serve a group of others, as KV heads do. With too few, several ranks hold each."""
        if self.count % count == 0:
            head = self.index // (self.count // count)
            return Share(count, head, head + 1)
        if count % self.count:
            raise IndivisibleError(
                f"its {count} {what} can be neither divided equally among {self.count} ranks nor copied equally"
            )
        return self.heads(count, what)

    def width(self, size: int, what: str) -> Share:
        """A share in whole groups, so not always an equal one. No rank has more than rank 0."""
        if size < self.count:
            raise IndivisibleError(f"its {what} of {size} cannot be divided among {self.count} ranks")
        unit = math.lcm(self.group_size, _FAST_MULTIPLE)
        while unit * self.count > size:
            unit = 1 if unit % 2 else unit // 2
        each, spare = divmod(-(-size // unit), self.count)
        start, stop = (unit * (each * index + min(index, spare)) for index in (self.index, self.index + 1))
        return Share(size, start, min(stop, size))
