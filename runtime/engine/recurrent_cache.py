"""Which state slots each sequence holds, beside its KV blocks, in a model with recurrent layers.

A step reads a sequence's state from its `state` slot, and writes it to `next_state`. They are the same slot unless the
old state is still wanted: by a fork, as a snapshot in the prefix cache, or in case a draft is rejected.
"""

from __future__ import annotations

from ..backends.step import NO_STATE
from ..bundle.manifest import BLOCK_SIZE
from ..options import Capacity
from .blocks import BlockPool
from .kv_cache import KVCacheManager, Prefix
from .schedule import Chunk
from .sequence import Request, Sequence

# Only a step that ends on a block boundary leaves a snapshot, so drafts stop at multiples of this.
_DRAFT_FENCE = 4 * BLOCK_SIZE


def cache_manager(capacity: Capacity, prefix_caching: bool) -> KVCacheManager:
    manager = RecurrentCacheManager if capacity.num_state_slots else KVCacheManager
    return manager(capacity, prefix_caching)


class RecurrentCacheManager(KVCacheManager):
    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        super().__init__(capacity, prefix_caching)
        self.states = BlockPool(capacity.num_state_slots)
        # The tokens that a step with a draft computes. They count only if all of the draft is accepted.
        self._on_trial: dict[Sequence, range] = {}

    def can_start(self, request: Request, prefix: Prefix) -> bool:
        takes_idle_snapshot = prefix.state != NO_STATE and self.states.holders[prefix.state] == 0
        needed = len(request.sequences) + takes_idle_snapshot
        return needed <= self.states.free and super().can_start(request, prefix)

    def start(self, sequence: Sequence, prefix: Prefix) -> None:
        super().start(sequence, prefix)
        self._hold(sequence, prefix.state)

    def share(self, sequence: Sequence, other: Sequence, computed: int) -> None:
        super().share(sequence, other, computed)
        self._hold(sequence, other.state if computed else NO_STATE)

    def longest_chunk(self, sequence: Sequence) -> int:
        """A chunk ends at a resume point, so that a snapshot can be taken there."""
        distances = (point * BLOCK_SIZE - sequence.computed for point in sequence.request.resume_points)
        return next((distance for distance in distances if distance > 0), sequence.pending)

    def can_allocate(self, chunks: list[Chunk]) -> bool:
        needed = sum(self._needs_slot(sequence) for sequence, _ in chunks)
        may_overwrite_snapshot = len(chunks) == 1 and self._is_only_holder(chunks[0][0])
        return (may_overwrite_snapshot or needed <= self.states.free) and super().can_allocate(chunks)

    def allocate(self, sequence: Sequence, count: int) -> list[tuple[int, int]]:
        if self._needs_slot(sequence):
            if self.states.free:
                sequence.next_state = self.states.reserve()
            else:
                self.states.withdraw(sequence.state)
        return super().allocate(sequence, count)

    def try_allocate_one(self, sequence: Sequence) -> bool:
        return not self._needs_slot(sequence) and super().try_allocate_one(sequence)

    def longest_draft(self, sequence: Sequence) -> int:
        if sequence.next_state == sequence.state and not self.states.free:
            return 0
        return min(super().longest_draft(sequence), -len(sequence.tokens) % _DRAFT_FENCE)

    def allocate_draft(self, sequence: Sequence, length: int) -> list[tuple[int, int]]:
        if sequence.next_state == sequence.state:
            sequence.next_state = self.states.reserve()
        self._on_trial[sequence] = range(sequence.computed, sequence.computed + 1 + length)
        return super().allocate_draft(sequence, length)

    def end_draft(self, sequence: Sequence) -> None:
        """After a rejection, the next step computes the accepted tokens again, together with the new one."""
        trial = self._on_trial.pop(sequence, None)
        if trial:
            is_accepted = sequence.computed == trial.stop
            sequence.computed = trial.start
            if is_accepted:
                self.commit(sequence, len(trial))
            else:
                self._settle_on(sequence, sequence.state)
        super().end_draft(sequence)

    def commit(self, sequence: Sequence, count: int) -> None:
        if sequence in self._on_trial:
            sequence.computed += count
            return
        super().commit(sequence, count)
        if sequence.next_state != sequence.state:
            self._settle_on(sequence, sequence.next_state)
        if self._prefix_caching and sequence.computed % BLOCK_SIZE == 0:
            self._take_snapshot(sequence)

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self._on_trial.pop(sequence, None)
        self._settle_on(sequence, NO_STATE)

    def cached_prefix(self, sequence: Sequence) -> Prefix:
        prefix = super().cached_prefix(sequence)
        return prefix._replace(state=self._snapshot(sequence, prefix.length)) if prefix.length else prefix

    def _last_resumable(self, sequence: Sequence, length: int) -> int:
        while True:
            while length and self._snapshot(sequence, length) == NO_STATE:
                length -= 1
            with_windows = super()._last_resumable(sequence, length)
            if with_windows == length:
                return length
            length = with_windows

    def _snapshot(self, sequence: Sequence, length: int) -> int:
        return self.states.find(sequence.block_hash(length - 1))

    def _take_snapshot(self, sequence: Sequence) -> None:
        """Nobody knows where a reply will end, so it has one at each boundary, which replaces the one before."""
        request, length = sequence.request, sequence.computed // BLOCK_SIZE
        name = sequence.block_hash(length - 1)
        if length in request.resume_points:
            self.states.publish(sequence.state, name)
        elif sequence.computed >= len(request.job.prompt) and request.batch_slots == 1:
            self.states.withdraw(self.states.find(sequence.reply_snapshot))
            sequence.reply_snapshot = name if self.states.publish(sequence.state, name) else b""

    def _is_only_holder(self, sequence: Sequence) -> bool:
        return sequence.state != NO_STATE and self.states.holders[sequence.state] == 1

    def _needs_slot(self, sequence: Sequence) -> bool:
        if sequence.next_state != sequence.state:
            return False
        return not self._is_only_holder(sequence) or self.states.is_published(sequence.state)

    def _hold(self, sequence: Sequence, slot: int) -> None:
        self.states.fork([slot])
        sequence.state = sequence.next_state = slot

    def _settle_on(self, sequence: Sequence, slot: int) -> None:
        """Gives back any other slot that it holds."""
        self.states.release(list({sequence.state, sequence.next_state} - {slot}))
        sequence.state = sequence.next_state = slot
