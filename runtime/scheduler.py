"""Decides which tokens each step computes.

There are no prefill and decode phases. A step spends its token budget on the tokens that sequences have
and have not computed, oldest request first. When blocks run out, the youngest request gives all of its
blocks back and is computed again later.
"""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Tuple

from .blocks import BlockPool
from .manifest import BLOCK_SIZE, blocks_for
from .options import Capacity
from .sequence import Request, Sequence, shared_prompt_blocks

Chunk = Tuple[Sequence, int]
"""A sequence, and how many of its pending tokens to compute."""


@dataclass
class Plan:
    budget: int
    chunks: list[Chunk] = field(default_factory=list)
    block_copies: list[tuple[int, int]] = field(default_factory=list)
    admitted: list[Request] = field(default_factory=list)


class Scheduler:
    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self.pool = BlockPool(capacity.num_blocks)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0
        self._capacity = capacity
        self._prefix_caching = prefix_caching

    def schedule(self) -> Plan:
        plan = Plan(self._capacity.max_num_batched_tokens)
        preemptions_before = self.preemptions
        # Preemption shortens the list from its end, which the loop allows for.
        for request in self.running:
            if plan.budget == 0:
                break
            self._continue(request, plan)
        if self.waiting and self.preemptions == preemptions_before:
            self._admit(plan)
        return plan

    def commit(self, plan: Plan) -> list[Sequence]:
        """Record that the plan has run. Returns the sequences that are now due a token."""
        due = []
        for sequence, count in plan.chunks:
            before = sequence.computed
            sequence.computed = after = before + count
            if after % BLOCK_SIZE < count and self._prefix_caching:
                for index in range(before // BLOCK_SIZE, after // BLOCK_SIZE):
                    self.pool.publish(sequence.blocks[index], sequence.block_hash(index))
            if after == len(sequence.tokens):
                due.append(sequence)
        return due

    def fork(self, parent: Sequence, choice: int) -> Sequence:
        child = parent.sibling(choice)
        child.blocks = self.pool.fork(parent.blocks)
        child.computed = parent.computed
        parent.request.sequences.append(child)
        return child

    def finish(self, sequence: Sequence) -> None:
        """Drop a sequence, and its request with the last of them."""
        request = sequence.request
        self._release(sequence)
        request.sequences.remove(sequence)
        request.seats = len(request.sequences)
        if not request.sequences:
            (self.running if request in self.running else self.waiting).remove(request)

    def restart_as_long(self, request: Request) -> None:
        """Keys that were rotated for a short sequence are of no use to a long one."""
        request.is_long = True
        for sequence in request.sequences:
            self._release(sequence)
            sequence.forget_hashes()

    def _continue(self, request: Request, plan: Plan) -> None:
        if len(request.sequences) == 1:
            sequence = request.sequences[0]
            # Most of the time: one new token that fits in the sequence's last block.
            if sequence.computed % BLOCK_SIZE and sequence.computed + 1 == len(sequence.tokens):
                plan.chunks.append((sequence, 1))
                plan.budget -= 1
                return
        chunks = self._next_chunks(request, plan.budget)
        while self._blocks_needed(chunks) > self.pool.free:
            if self._preempt_youngest() is request:
                return
        for sequence, count in chunks:
            self._reserve(sequence, count, plan)
            plan.chunks.append((sequence, count))
            plan.budget -= count

    def _next_chunks(self, request: Request, budget: int) -> list[Chunk]:
        if len(request.sequences) == 1:
            only = request.sequences[0]
            return [(only, min(only.pending, budget))]

        # After a preemption one sequence computes the prompt again, and the others then share it.
        shared = shared_prompt_blocks(len(request.job.prompt))
        leader = max(request.sequences, key=lambda sequence: sequence.computed)
        if leader.computed < shared * BLOCK_SIZE:
            return [(leader, min(shared * BLOCK_SIZE - leader.computed, budget))]
        for sequence in request.sequences:
            if not sequence.blocks:
                sequence.blocks = self.pool.fork(leader.blocks[:shared])
                sequence.computed = shared * BLOCK_SIZE

        if sum(sequence.pending for sequence in request.sequences) <= budget:
            return [(sequence, sequence.pending) for sequence in request.sequences]
        # Each stops short of its last token, so that all get their logits in the same step.
        chunks = []
        for sequence in request.sequences:
            count = min(sequence.pending - 1, budget)
            if count > 0:
                chunks.append((sequence, count))
                budget -= count
        return chunks

    def _blocks_needed(self, chunks: list[Chunk]) -> int:
        needed = sum(blocks_for(seq.computed + count) - len(seq.blocks) for seq, count in chunks)
        if len(chunks) == 1 and len(chunks[0][0].request.sequences) == 1:
            return needed
        # Writers of a shared block each take a copy, except a last holder, which keeps the original.
        writers = Counter(seq.blocks[-1] for seq, _ in chunks if seq.computed % BLOCK_SIZE)
        return needed + sum(min(count, self.pool.holders[block] - 1) for block, count in writers.items())

    def _reserve(self, sequence: Sequence, count: int, plan: Plan) -> None:
        blocks = sequence.blocks
        if sequence.computed % BLOCK_SIZE and self.pool.holders[blocks[-1]] > 1:
            original = blocks[-1]
            blocks[-1] = self.pool.reserve()
            self.pool.release([original])
            plan.block_copies.append((original, blocks[-1]))
        while len(blocks) * BLOCK_SIZE < sequence.computed + count:
            blocks.append(self.pool.reserve())

    def _preempt_youngest(self) -> Request:
        request = self.running.pop()
        for sequence in request.sequences:
            self._release(sequence)
        self.waiting.appendleft(request)
        self.preemptions += 1
        return request

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        del sequence.blocks[:]
        sequence.computed = 0

    def _admit(self, plan: Plan) -> None:
        seats = self._capacity.max_num_seqs - sum(request.seats for request in self.running)
        while self.waiting and plan.budget > 0 and self.waiting[0].seats <= seats:
            request = self.waiting[0]
            leader = request.sequences[0]
            cached = self._cached_prefix(leader)
            # Starting a request whose known tokens do not fit would only get it preempted.
            already_held = sum(self.pool.holders[block] > 0 for block in cached)
            if _blocks_for_known_tokens(request) - already_held > self.pool.free:
                return
            leader.blocks = self.pool.fork(cached)
            leader.computed = len(cached) * BLOCK_SIZE
            seats -= request.seats
            self.running.append(self.waiting.popleft())
            plan.admitted.append(request)
            self._continue(request, plan)

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        if not self._prefix_caching:
            return []
        usable = shared_prompt_blocks(len(sequence.tokens))
        return self.pool.match(map(sequence.block_hash, range(usable)))


def _blocks_for_known_tokens(request: Request) -> int:
    shared = shared_prompt_blocks(len(request.job.prompt))
    return shared + sum(blocks_for(len(sequence.tokens)) - shared for sequence in request.sequences)
