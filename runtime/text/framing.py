"""The special tokens that a tokenizer puts around one text or a pair, and how a pair is cut to fit between them.

The library can do both, but only with one limit for all threads, and it keeps every piece that it cuts off.
"""

from __future__ import annotations

from typing import Any, NamedTuple


class Frame(NamedTuple):
    before: list[int]
    between: list[int]
    after: list[int]
    second_type_at: int | None = None
    """How far into `between` the tokens of type 1 start, if there are any."""

    @classmethod
    def of(cls, backend: Any, is_pair: bool) -> Frame:
        """Found by encoding a sample."""
        sample = backend.encode("a", "a" if is_pair else None)
        own = [index for index, is_added in enumerate(sample.special_tokens_mask) if not is_added]
        gap = range(own[len(own) // 2 - 1] + 1, own[len(own) // 2]) if is_pair else range(0)
        second_type_at = sample.type_ids.index(1) - gap.start if is_pair and 1 in sample.type_ids else None
        ids = sample.ids
        return cls(ids[: own[0]], ids[gap.start : gap.stop], ids[own[-1] + 1 :], second_type_at)

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: list[int], second: list[int]) -> list[int]:
        return [*self.before, *first, *self.between, *second, *self.after]


NO_FRAME = Frame([], [], [])


def shares_of_room(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each of two texts keeps. The longer loses them first, as in transformers."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
