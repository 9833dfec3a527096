"""Decides which tokens each step computes.

There are no prefill and decode phases. A step spends its token budget on the tokens that sequences have
and have not computed, oldest request first. When blocks run out, the youngest request gives all of its
blocks back and is computed again later.
"""

from __future__ import annotations

from collections import Counter, deque

from .blocks import BlockPool
from .drafts import Proposer
from .manifest import BLOCK_SIZE, blocks_for
from .options import Capacity
from .plan import Chunk, Plan
from .sequence import Request, Sequence, shared_prompt_blocks


class Scheduler:
    def __init__(self, capacity: Capacity, prefix_caching: bool, proposer: Proposer | None = None) -> None:
        self.pool = BlockPool(capacity.num_blocks)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0
        self._capacity = capacity
        self._prefix_caching = prefix_caching
        self._proposer = proposer

    def schedule(self) -> Plan:
        seats_taken = sum([request.seats for request in self.running])
        plan = Plan(self._capacity.max_num_batched_tokens, self._capacity.max_num_seqs - seats_taken)
        preemptions_before = self.preemptions
        # Preemption shortens the list from its end, which the loop allows for.
        for request in self.running:
            if plan.budget == 0:
                break
            # Most of the time: one sequence with one new token, which needs at most a free block.
            sequence = request.sequences[0]
            is_simple = len(request.sequences) == 1 and sequence.computed + 1 == len(sequence.tokens)
            if is_simple and (sequence.computed % BLOCK_SIZE or self._add_block(sequence)):
                plan.chunks.append((sequence, 1))
                plan.budget -= 1
            elif sequence.pending:  # or else it waits for the last step's answers
                self._continue(request, plan)
        if self.waiting and self.preemptions == preemptions_before:
            self._admit(plan)
        if self._proposer:
            self._speculate(plan, self._proposer)
        plan.assign_rows()
        return plan

    def commit(self, plan: Plan) -> None:
        """Record that the backend has taken the plan. Later steps run after it, so they may rely on it."""
        for sequence, count in plan.chunks:
            if not sequence.is_finished:
                sequence.computed += count
                if sequence.computed % BLOCK_SIZE < count:
                    self._publish(sequence, count)

    def accept_draft_token(self, sequence: Sequence) -> None:
        sequence.computed += 1
        self._publish(sequence, 1)

    def drop_draft_blocks(self, sequence: Sequence) -> None:
        kept = blocks_for(sequence.computed)
        self.pool.release(sequence.blocks[kept:])
        del sequence.blocks[kept:]

    def fork(self, parent: Sequence, choice: int) -> Sequence:
        child = parent.sibling(choice)
        child.blocks = self.pool.fork(parent.blocks)
        child.computed = parent.computed
        parent.request.sequences.append(child)
        return child

    def finish(self, sequence: Sequence) -> None:
        """Drop a sequence, and its request with the last of them."""
        request = sequence.request
        sequence.is_finished = True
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

    def _publish(self, sequence: Sequence, count: int) -> None:
        """The blocks that its last `count` computed tokens have filled."""
        if self._prefix_caching:
            for index in range((sequence.computed - count) // BLOCK_SIZE, sequence.computed // BLOCK_SIZE):
                self.pool.publish(sequence.blocks[index], sequence.block_hash(index))

    def _continue(self, request: Request, plan: Plan) -> None:
        budget = min(plan.budget, request.seats + plan.spare_seats) if request.is_scoring else plan.budget
        chunks = self._next_chunks(request, budget)
        while self._blocks_needed(chunks) > self.pool.free:
            if self._preempt_youngest() is request:
                return
        for sequence, count in chunks:
            self._reserve(sequence, count, plan)
            plan.chunks.append((sequence, count))
            plan.budget -= count
            if request.is_scoring:
                plan.scored.append(sequence)
                plan.spare_seats -= max(0, count - request.seats)

    def _add_block(self, sequence: Sequence) -> bool:
        has_room = self.pool.free > 0
        if has_room:
            sequence.blocks.append(self.pool.reserve())
        return has_room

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
        in_the_making = {self._next_hash(*chunk) for chunk in plan.chunks if chunk[1] > 1}
        deferred = []
        while self.waiting and plan.budget > 0 and self.waiting[0].seats <= plan.spare_seats:
            request = self.waiting[0]
            leader = request.sequences[0]
            reusable = self._reusable_blocks(leader)
            cached = self.pool.match(map(leader.block_hash, range(reusable)))
            if len(cached) < reusable and leader.block_hash(len(cached)) in in_the_making:
                deferred.append(self.waiting.popleft())  # one step later, that much more is cached
                continue
            # Starting a request whose known tokens do not fit would only get it preempted.
            already_held = sum(self.pool.holders[block] > 0 for block in cached)
            if _blocks_for_known_tokens(request) - already_held > self.pool.free:
                break
            leader.blocks = self.pool.fork(cached)
            leader.computed = len(cached) * BLOCK_SIZE
            plan.spare_seats -= request.seats
            self.running.append(self.waiting.popleft())
            plan.admitted.append(request)
            earlier_chunks = len(plan.chunks)
            self._continue(request, plan)
            in_the_making.update(self._next_hash(*chunk) for chunk in plan.chunks[earlier_chunks:])
        self.waiting.extendleft(reversed(deferred))

    def _reusable_blocks(self, sequence: Sequence) -> int:
        if not self._prefix_caching:
            return 0
        request = sequence.request
        return shared_prompt_blocks(request.scored if request.is_scoring else len(sequence.tokens))

    def _next_hash(self, sequence: Sequence, count: int) -> bytes | None:
        """Of the first block that this chunk fills."""
        index = sequence.computed // BLOCK_SIZE
        fills_it = (sequence.computed + count) // BLOCK_SIZE > index
        return sequence.block_hash(index) if fills_it and self._prefix_caching else None

    def _speculate(self, plan: Plan, proposer: Proposer) -> None:
        """Speculation never displaces a request: it uses only budget, batch slots and blocks that are left over."""
        for sequence, count in plan.chunks:
            request = sequence.request
            if count > 1 or not sequence.generated or sequence.pending > 1 or request.seats > 1:
                continue
            if request.job.beam_width:
                continue
            length = len(sequence.tokens)
            block_room = (len(sequence.blocks) + self.pool.free) * BLOCK_SIZE - length
            token_room = request.max_length - length - 1
            limit = min(plan.budget, plan.spare_seats, block_room, token_room)
            draft = proposer.propose(sequence, limit) if limit > 0 else None
            if draft:
                self._reserve(sequence, 1 + len(draft), plan)
                plan.drafts[sequence] = draft
                plan.budget -= len(draft)
                plan.spare_seats -= len(draft)


def _blocks_for_known_tokens(request: Request) -> int:
    shared = shared_prompt_blocks(len(request.job.prompt))
    return shared + sum(blocks_for(len(sequence.tokens)) - shared for sequence in request.sequences)
