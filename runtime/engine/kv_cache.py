"""Which KV blocks each sequence holds. The scheduler decides who runs, and asks this what that would take.

A sequence's `blocks` has an entry for each group of layers for its first 16 tokens, then for the next 16, and so on.
A group with a window keeps what it needs to go on from the last block boundary, and has NO_BLOCK before that.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ..backends.kv_room import peak_blocks, shared_prompt_blocks
from ..backends.step import NO_BLOCK, NO_STATE
from ..bundle.manifest import BLOCK_SIZE, blocks_for
from ..options import Capacity
from .blocks import BlockPool
from .schedule import Chunk
from .sequence import Request, Sequence

# A chat template may end a prompt with a few tokens, such as "<think>", that it leaves out at the next turn.
_FICKLE_PROMPT_END = 8
# A shared prefix that is only one block longer than a hit is not worth a resume point.
_LEAST_GAIN = 2


class Prefix(NamedTuple):
    """What a sequence can take from the prefix cache. Lengths count blocks of 16 tokens."""

    length: int = 0
    blocks: tuple[int, ...] = ()
    state: int = NO_STATE
    branch: int = 0
    """Where it parts from an earlier sequence, if a window or a state was missing to go on from there."""
    awaited: tuple[bytes, ...] = ()
    """The hashes of blocks that would make it longer."""


class KVCacheManager:
    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self.pool = BlockPool(capacity.blocks_of_all_groups)
        self._capacity = capacity
        self._prefix_caching = prefix_caching
        self._groups = len(capacity.windows)
        self._tags = [bytes(group) for group in range(self._groups)]  # so that each group's hashes differ
        self._full = [group for group, window in enumerate(capacity.windows) if not window]
        # For each group with a window, how many blocks before a boundary the token after it sees.
        self._reach = {
            group: blocks_for(window - 1) for group, window in enumerate(capacity.windows) if window
        }
        self._resumes_anywhere = not (self._reach or capacity.num_state_slots)

    @property
    def usage(self) -> float:
        return 1 - self.pool.free / self.pool.num_blocks

    def can_start(self, request: Request, prefix: Prefix) -> bool:
        """Whether all of its known tokens fit. Starting it otherwise would only get it preempted."""
        capacity, sequences = self._capacity, request.sequences
        shared = shared_prompt_blocks(len(request.job.prompt))
        blocks = shared + sum(blocks_for(len(sequence.tokens)) - shared for sequence in sequences)
        needed = peak_blocks(capacity.windows, blocks, len(sequences), capacity.max_num_batched_tokens)
        already_held = sum(block != NO_BLOCK and self.pool.holders[block] > 0 for block in prefix.blocks)
        return needed - already_held <= self.pool.free

    def start(self, sequence: Sequence, prefix: Prefix) -> None:
        sequence.blocks = self.pool.fork(prefix.blocks)
        sequence.computed = prefix.length * BLOCK_SIZE
        if self._prefix_caching and not self._resumes_anywhere:
            prompt_end = (len(sequence.request.job.prompt) - _FICKLE_PROMPT_END) // BLOCK_SIZE
            points = {prefix.length, prefix.branch, prompt_end}
            sequence.request.resume_points = sorted(point for point in points if point > 0)

    def share(self, sequence: Sequence, other: Sequence, computed: int) -> None:
        """Starts a sequence that holds nothing from another. Only full attention can start from its past."""
        sequence.blocks = self.pool.fork(other.blocks[: blocks_for(computed) * self._groups])
        sequence.computed = computed

    def longest_chunk(self, sequence: Sequence) -> int:
        return sequence.pending

    def can_allocate(self, chunks: list[Chunk]) -> bool:
        """The chunks are those of one request."""
        groups = self._groups
        needed = sum(blocks_for(seq.computed + count) * groups - len(seq.blocks) for seq, count in chunks)
        # Writers of a shared block each take a copy, except a last holder, which keeps the original.
        writers = Counter(seq.blocks[-1] for seq, _ in chunks if seq.computed % BLOCK_SIZE)
        copies = sum(min(count, self.pool.holders[block] - 1) for block, count in writers.items())
        return needed + copies * groups <= self.pool.free

    def allocate(self, sequence: Sequence, count: int) -> list[tuple[int, int]]:
        """Makes room for `count` more computed tokens. Returns the (from, to) blocks to copy first."""
        blocks, copies = sequence.blocks, []
        if sequence.computed % BLOCK_SIZE and self.pool.holders[blocks[-1]] > 1:
            for last in range(-self._groups, 0):
                original = blocks[last]
                blocks[last] = self.pool.reserve()
                self.pool.release([original])
                copies.append((original, blocks[last]))
        for _ in range(blocks_for(sequence.computed + count) * self._groups - len(blocks)):
            blocks.append(self.pool.reserve())
        return copies

    def try_allocate_one(self, sequence: Sequence) -> bool:
        """The quick way for a decode step, if the sequence has no siblings to share its last block with."""
        if sequence.computed % BLOCK_SIZE:
            return True
        blocks = sequence.blocks
        missing = (sequence.computed // BLOCK_SIZE + 1) * self._groups - len(blocks)
        if missing > self.pool.free:
            return False
        for _ in range(missing):
            blocks.append(self.pool.reserve())
        return True

    def longest_draft(self, sequence: Sequence) -> int:
        """How many more tokens than it has now it could hold."""
        return (len(sequence.blocks) + self.pool.free) // self._groups * BLOCK_SIZE - len(sequence.tokens)

    def allocate_draft(self, sequence: Sequence, length: int) -> list[tuple[int, int]]:
        return self.allocate(sequence, 1 + length)

    def end_draft(self, sequence: Sequence) -> None:
        """Its accepted tokens have been committed. Gives back the blocks that the others took."""
        self._trim(sequence)

    def commit(self, sequence: Sequence, count: int) -> None:
        """Counts more tokens as computed. Offers the blocks that they fill to later requests, and slides windows."""
        sequence.computed += count
        if sequence.computed % BLOCK_SIZE < count:
            filled = range((sequence.computed - count) // BLOCK_SIZE, sequence.computed // BLOCK_SIZE)
            if self._prefix_caching:
                self._publish(sequence, filled)
            if self._reach:
                self._slide(sequence, filled)

    def release(self, sequence: Sequence) -> None:
        sequence.computed = 0
        self._trim(sequence)

    def cached_prefix(self, sequence: Sequence) -> Prefix:
        if not self._prefix_caching:
            return Prefix()
        request = sequence.request
        known = request.scored if request.is_scoring else len(sequence.tokens)
        if len(request.sequences) > 1 and not self._resumes_anywhere:
            known = len(request.job.prompt)  # its siblings must start from where it is
        matched = reusable = shared_prompt_blocks(known)
        for group in self._full:
            lacking = (index for index in range(matched) if self._find(sequence, group, index) == NO_BLOCK)
            matched = next(lacking, matched)

        length = self._last_resumable(sequence, matched)
        blocks = tuple(
            self._find(sequence, group, index)
            if index >= length - self._reach.get(group, length)
            else NO_BLOCK
            for index in range(length)
            for group in range(self._groups)
        )
        branch = matched if self._full and matched - length >= _LEAST_GAIN else 0
        # The next block, the next that it may share with another sequence, and the last before the branch.
        indices = {length, matched, branch - 1}
        awaited = tuple(sequence.block_hash(index) for index in indices if 0 <= index < reusable)
        return Prefix(length, blocks, branch=branch, awaited=awaited)

    def hashes_in_the_making(self, chunks: list[Chunk]) -> set[bytes]:
        """Of the first block that each prompt chunk fills, and of the blocks before its coming resume points."""
        hashes = set()
        for sequence, count in chunks if self._prefix_caching else ():
            if count == 1:
                continue
            index = sequence.computed // BLOCK_SIZE
            if (sequence.computed + count) // BLOCK_SIZE > index:
                hashes.add(sequence.block_hash(index))
            points = sequence.request.resume_points
            hashes.update(sequence.block_hash(point - 1) for point in points if point > index)
        return hashes

    def _find(self, sequence: Sequence, group: int, index: int) -> int:
        return self.pool.find(sequence.block_hash(index) + self._tags[group])

    def _last_resumable(self, sequence: Sequence, length: int) -> int:
        """The last boundary, up to `length`, whose windows are all in the cache."""
        index = length - 1
        while index >= 0 and (groups := [g for g, reach in self._reach.items() if index >= length - reach]):
            if any(self._find(sequence, group, index) == NO_BLOCK for group in groups):
                length = index
            index -= 1
        return length

    def _publish(self, sequence: Sequence, filled: range) -> None:
        """For want of a window or a state, a sequence may have computed blocks that were in the cache.

        A window's block supersedes none, since it may be released as unlikely, and the other may be likely.
        """
        for index in filled:
            name = sequence.block_hash(index)
            for group, tag in enumerate(self._tags):
                block = sequence.blocks[index * self._groups + group]
                self.pool.publish(block, name + tag, supersedes=group not in self._reach)

    def _slide(self, sequence: Sequence, filled: range) -> None:
        """Blocks from which nobody is likely to resume are evicted first, or they would flush the prefix cache.

        Without a full group, nothing would then tell where sequences part, so all blocks count as likely.
        """
        blocks, points = sequence.blocks, sequence.request.resume_points
        for group, reach in self._reach.items():
            for index in range(max(0, filled.start - reach), filled.stop - reach):
                entry = index * self._groups + group
                is_likely = not self._full or any(point - reach <= index <= point for point in points)
                self.pool.release([blocks[entry]], evict_first=not is_likely)
                blocks[entry] = NO_BLOCK

    def _trim(self, sequence: Sequence) -> None:
        kept = blocks_for(sequence.computed) * self._groups
        self.pool.release(sequence.blocks[kept:])
        del sequence.blocks[kept:]
