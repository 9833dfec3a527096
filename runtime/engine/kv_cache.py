"""Which KV blocks each sequence holds. The scheduler decides who runs, and asks this what that would take."""

from __future__ import annotations

from collections import Counter

from ..bundle.manifest import BLOCK_SIZE, blocks_for
from .blocks import BlockPool
from .schedule import Chunk
from .sequence import Request, Sequence, shared_prompt_blocks


class KVCacheManager:
    def __init__(self, num_blocks: int, prefix_caching: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self._prefix_caching = prefix_caching

    @property
    def usage(self) -> float:
        return 1 - self.pool.free / self.pool.num_blocks

    def can_start(self, request: Request, cached: list[int]) -> bool:
        """Whether all of its known tokens fit. Starting it otherwise would only get it preempted."""
        shared = shared_prompt_blocks(len(request.job.prompt))
        needed = shared + sum(blocks_for(len(sequence.tokens)) - shared for sequence in request.sequences)
        already_held = sum(self.pool.holders[block] > 0 for block in cached)
        return needed - already_held <= self.pool.free

    def can_allocate(self, chunks: list[Chunk]) -> bool:
        """The chunks are those of one request."""
        needed = sum(blocks_for(seq.computed + count) - len(seq.blocks) for seq, count in chunks)
        # Writers of a shared block each take a copy, except a last holder, which keeps the original.
        writers = Counter(seq.blocks[-1] for seq, _ in chunks if seq.computed % BLOCK_SIZE)
        copies = sum(min(count, self.pool.holders[block] - 1) for block, count in writers.items())
        return needed + copies <= self.pool.free

    def room_after(self, sequence: Sequence) -> int:
        """How many more tokens than it has now it could hold."""
        return (len(sequence.blocks) + self.pool.free) * BLOCK_SIZE - len(sequence.tokens)

    def allocate(self, sequence: Sequence, count: int) -> list[tuple[int, int]]:
        """Makes room for `count` more computed tokens. Returns the (from, to) blocks to copy first."""
        blocks, copies = sequence.blocks, []
        if sequence.computed % BLOCK_SIZE and self.pool.holders[blocks[-1]] > 1:
            original = blocks[-1]
            blocks[-1] = self.pool.reserve()
            self.pool.release([original])
            copies.append((original, blocks[-1]))
        while len(blocks) * BLOCK_SIZE < sequence.computed + count:
            blocks.append(self.pool.reserve())
        return copies

    def try_allocate_one(self, sequence: Sequence) -> bool:
        """The quick way for a decode step, if the sequence has no siblings to share its last block with."""
        if sequence.computed < len(sequence.blocks) * BLOCK_SIZE:
            return True
        has_room = self.pool.free > 0
        if has_room:
            sequence.blocks.append(self.pool.reserve())
        return has_room

    def commit(self, sequence: Sequence, count: int) -> None:
        """Counts more tokens as computed, and offers the blocks that they fill to later requests."""
        sequence.computed += count
        if self._prefix_caching and sequence.computed % BLOCK_SIZE < count:
            for index in range((sequence.computed - count) // BLOCK_SIZE, sequence.computed // BLOCK_SIZE):
                self.pool.publish(sequence.blocks[index], sequence.block_hash(index))

    def share(self, sequence: Sequence, blocks: list[int], computed: int) -> None:
        """Starts a sequence that holds nothing from the blocks of another, or of the prefix cache."""
        sequence.blocks = self.pool.fork(blocks)
        sequence.computed = computed

    def trim(self, sequence: Sequence) -> None:
        """Gives back the blocks past its computed tokens, which a rejected draft took."""
        kept = blocks_for(sequence.computed)
        self.pool.release(sequence.blocks[kept:])
        del sequence.blocks[kept:]

    def release(self, sequence: Sequence) -> None:
        sequence.computed = 0
        self.trim(sequence)

    def cached_prefix(self, sequence: Sequence) -> tuple[list[int], bytes | None]:
        """The blocks that it can take from the prefix cache, and the hash of the first that it lacks."""
        if not self._prefix_caching:
            return [], None
        request = sequence.request
        reusable = shared_prompt_blocks(request.scored if request.is_scoring else len(sequence.tokens))
        cached = self.pool.match(map(sequence.block_hash, range(reusable)))
        return cached, sequence.block_hash(len(cached)) if len(cached) < reusable else None

    def hashes_in_the_making(self, chunks: list[Chunk]) -> set[bytes]:
        """Of the first block that each prompt chunk fills."""
        hashes = set()
        for sequence, count in chunks if self._prefix_caching else ():
            index = sequence.computed // BLOCK_SIZE
            if count > 1 and (sequence.computed + count) // BLOCK_SIZE > index:
                hashes.add(sequence.block_hash(index))
        return hashes
