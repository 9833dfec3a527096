"""Who holds which KV block or state slot. The pool deals in integers; the memory itself belongs to the backend."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from typing import Iterable, Sequence

from ..backends.step import NO_BLOCK


def chain_hash(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a block by its tokens and all before them. A collision would leak one user's text to another."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()


class BlockPool:
    """Wherever it takes blocks, it passes over NO_BLOCK."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.holders = [0] * num_blocks
        # A stack: reusing the block just released touches no new memory.
        self._empty = list(reversed(range(num_blocks)))
        # Published blocks that nobody holds, the next to be evicted first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def find(self, name: bytes) -> int:
        """The block that is published under that hash, or NO_BLOCK. `fork` it to keep it."""
        return self._block_of.get(name, NO_BLOCK)

    def is_published(self, block: int) -> bool:
        return block in self._hash_of

    def reserve(self) -> int:
        """A block with one holder. The caller has checked `free`."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self.holders[block] = 1
        return block

    def fork(self, blocks: Iterable[int]) -> array[int]:
        """Add a holder to each block, and return that holder's own table."""
        table = array("i", blocks)
        for block in table:
            if block == NO_BLOCK:
                continue
            if self.holders[block] == 0:
                del self._idle[block]
            self.holders[block] += 1
        return table

    def publish(self, block: int, name: bytes, supersedes: bool = False) -> bool:
        """Offer a full, computed block to later requests. False if another has that hash already.

        With `supersedes`, it takes the place of such a block that nobody holds, which would be evicted sooner.
        """
        if name in self._block_of:
            earlier = self._block_of[name]
            if not (supersedes and earlier in self._idle):
                return False
            self.withdraw(earlier)
        self._block_of[name] = block
        self._hash_of[block] = name
        return True

    def withdraw(self, block: int) -> None:
        """Undo `publish`."""
        if block in self._hash_of:
            del self._block_of[self._hash_of.pop(block)]
        if block in self._idle:
            del self._idle[block]
            self._empty.append(block)

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        # Last block first: a prefix is of use without its tail, but not the other way round.
        for block in reversed(blocks):
            if block == NO_BLOCK:
                continue
            self.holders[block] -= 1
            if self.holders[block] > 0:
                continue
            if block in self._hash_of:
                self._idle[block] = None
                if evict_first:
                    self._idle.move_to_end(block, last=False)
            else:
                self._empty.append(block)
