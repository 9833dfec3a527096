"""Who holds which KV block. The pool deals in integers; the memory itself belongs to the backend."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from typing import Iterable, Sequence


def chain_hash(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a block by its tokens and all before them. A collision would leak one user's text to another."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()


class BlockPool:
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

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The published blocks for the longest prefix of `hashes`. `fork` them to keep them."""
        blocks = []
        for name in hashes:
            if name not in self._block_of:
                break
            blocks.append(self._block_of[name])
        return blocks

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
            if self.holders[block] == 0:
                del self._idle[block]
            self.holders[block] += 1
        return table

    def publish(self, block: int, name: bytes) -> None:
        """Offer a full, computed block to later requests."""
        if name not in self._block_of:
            self._block_of[name] = block
            self._hash_of[block] = name

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first: a prefix is of use without its tail, but not the other way round.
        for block in reversed(blocks):
            self.holders[block] -= 1
            if self.holders[block] > 0:
                continue
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._empty.append(block)
