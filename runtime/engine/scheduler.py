"""Decides which tokens each step computes.

There are no prefill and decode phases. A step spends its token budget on the tokens that sequences have
and have not computed, oldest request first. Prompts get only what the running streams leave. When blocks
run out, the youngest request gives all of its blocks back and is computed again later.
"""

from __future__ import annotations

from collections import deque

from ..backends.kv_room import shared_prompt_blocks
from ..bundle.manifest import BLOCK_SIZE
from ..options import Capacity
from .adapter_turns import AdapterTurns
from .image_rows import ImageRows
from .recurrent_cache import cache_manager
from .schedule import Chunk, Schedule
from .sequence import Request, Sequence


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        prefix_caching: bool,
        images: ImageRows | None = None,
        whole_inputs: bool = False,
        max_loras: int = 1,
    ) -> None:
        self.cache = cache_manager(capacity, prefix_caching and not whole_inputs)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0
        self._capacity = capacity
        self._images = images
        self._whole_inputs = whole_inputs
        self._turns = AdapterTurns(max_loras)

    def schedule(self) -> Schedule:
        slots_taken = sum([request.batch_slots for request in self.running])
        schedule = Schedule(self._capacity.max_num_batched_tokens, self._capacity.max_num_seqs - slots_taken)
        schedule.prompt_budget = self._prompt_budget()
        preemptions_before = self.preemptions
        # Preemption shortens the list from its end, which the loop allows for.
        for request in self.running:
            if schedule.budget == 0:
                break
            # Most of the time: one sequence with one new token, which needs at most a free block.
            sequence = request.sequences[0]
            is_simple = len(request.sequences) == 1 and sequence.computed + 1 == len(sequence.tokens)
            if is_simple and sequence.generated and self.cache.try_allocate_one(sequence):
                schedule.chunks.append((sequence, 1))
                schedule.budget -= 1
            elif sequence.pending:  # or else it waits for the last step's answers
                self._continue(request, schedule)
        if self.waiting and self.preemptions == preemptions_before:
            self._admit(schedule, self._capacity.max_running - slots_taken)
        schedule.assign_rows()
        return schedule

    def commit(self, schedule: Schedule) -> None:
        """Record that the backend has taken the schedule. Later steps run after it, so they may rely on it."""
        for sequence, count in schedule.chunks:
            if not sequence.is_finished:
                self.cache.commit(sequence, count)

    def fork(self, parent: Sequence, choice: int) -> Sequence:
        child = parent.sibling(choice)
        self.cache.share(child, parent, parent.computed)
        parent.request.sequences.append(child)
        return child

    def finish(self, sequence: Sequence) -> None:
        """Drop a sequence, and its request with the last of them."""
        request = sequence.request
        sequence.is_finished = True
        self.cache.release(sequence)
        request.sequences.remove(sequence)
        request.batch_slots = len(request.sequences)
        if not request.sequences:
            (self.running if request in self.running else self.waiting).remove(request)

    def rewind(self, schedule: Schedule) -> list[Request]:
        """Preempts the requests of a step that broke off, since nobody knows how much of it was done."""
        in_step = {sequence.request for sequence, _ in schedule.chunks}
        requests = [request for request in self.running if request in in_step]
        for request in reversed(requests):
            self.running.remove(request)
            self._preempt(request)
        return requests

    def restart_as_long(self, request: Request) -> None:
        """Keys that were rotated for a short sequence are of no use to a long one."""
        request.is_long = True
        for sequence in request.sequences:
            self.cache.release(sequence)
            sequence.forget_hashes()

    def _prompt_budget(self) -> int:
        budget = self._capacity.max_num_batched_tokens
        streams = sum([request.batch_slots for request in self.running if request.is_streaming])
        if not streams:
            return budget
        return max(min(budget - streams, self._capacity.prompt_tokens_beside_streams or budget), 0)

    def _continue(self, request: Request, schedule: Schedule) -> None:
        is_prompt = not request.is_streaming
        budget = min(schedule.budget, schedule.prompt_budget) if is_prompt else schedule.budget
        if request.is_scoring:
            budget = min(budget, request.batch_slots + schedule.spare_slots)
        chunks = self._next_chunks(request, budget) if budget else []
        if self._images and request.job.images:
            ready = self._images.ready_parts(chunks)
            schedule.held_up += chunks if ready != chunks else ()
            chunks = ready
        while not self.cache.can_allocate(chunks):
            youngest = self.running.pop()
            self._preempt(youngest)
            if youngest is request:
                return
        for sequence, count in chunks:
            schedule.block_copies += self.cache.allocate(sequence, count)
            schedule.chunks.append((sequence, count))
            schedule.budget -= count
            schedule.prompt_budget -= count if is_prompt else 0
            if request.is_scoring:
                schedule.scored.append(sequence)
                schedule.spare_slots -= max(0, count - request.batch_slots)

    def _next_chunks(self, request: Request, budget: int) -> list[Chunk]:
        if len(request.sequences) == 1:
            only = request.sequences[0]
            return [(only, min(self.cache.longest_chunk(only), budget))]

        # After a preemption one sequence computes the prompt again, and the others then share it.
        shared = shared_prompt_blocks(len(request.job.prompt))
        leader = max(request.sequences, key=lambda sequence: sequence.computed)
        if leader.computed < shared * BLOCK_SIZE:
            unshared = shared * BLOCK_SIZE - leader.computed
            return [(leader, min(unshared, self.cache.longest_chunk(leader), budget))]
        for sequence in request.sequences:
            if not sequence.blocks:
                self.cache.share(sequence, leader, shared * BLOCK_SIZE)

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

    def _preempt(self, request: Request) -> None:
        for sequence in request.sequences:
            self.cache.release(sequence)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def _admit(self, schedule: Schedule, room: int) -> None:
        """`room` is how many more sequences may run."""
        in_the_making = self.cache.hashes_in_the_making(schedule.chunks + schedule.held_up)
        deferred = []
        self._turns.begin_step(self.running)
        while self.waiting and min(schedule.budget, schedule.prompt_budget) > 0:
            request = self.waiting[0]
            if request.batch_slots > min(room, schedule.spare_slots):
                break
            if self._turns.must_wait(request):
                deferred.append(self.waiting.popleft())
                continue
            leader = request.sequences[0]
            if self._whole_inputs and leader.pending > schedule.budget:
                break
            prefix = self.cache.cached_prefix(leader)
            if not in_the_making.isdisjoint(prefix.awaited):
                deferred.append(self.waiting.popleft())  # one step later, that much more is cached
                continue
            if not self.cache.can_start(request, prefix):
                break
            self.cache.start(leader, prefix)
            self._turns.admit(request, self.waiting)
            room -= request.batch_slots
            schedule.spare_slots -= request.batch_slots
            self.running.append(self.waiting.popleft())
            schedule.admitted.append(request)
            earlier_chunks = len(schedule.chunks)
            self._continue(request, schedule)
            in_the_making |= self.cache.hashes_in_the_making(
                schedule.chunks[earlier_chunks:] + schedule.held_up
            )
        self.waiting.extendleft(reversed(deferred))
