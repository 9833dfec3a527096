"""Speculative decoding: a proposer guesses a sequence's next tokens, and one step checks that *draft* as a whole.

A guess counts only if it is the very token that the sequence then draws. So no proposer can change the output.
"""

from __future__ import annotations

from ...protocol import DraftCounts
from ..kv_cache import KVCacheManager
from ..schedule import Schedule
from ..sequence import Sequence


class Proposer:
    needs_newest_tokens = False
    """Whether the next drafts are worth waiting for the step in flight, so that no token is a placeholder."""

    def propose(self, limits: dict[Sequence, int], schedule: Schedule) -> dict[Sequence, list[int]]:
        """Drafts for some of the sequences in `limits`, which says how long each may be."""
        raise NotImplementedError

    def note_step(self, tokens: int, seconds: float) -> None:
        """How long the model took for a step of that size."""


class Speculation:
    """It never displaces a request: it uses only the budget, batch slots and blocks that a schedule leaves over."""

    def __init__(self, proposer: Proposer, max_tokens: int, cache: KVCacheManager) -> None:
        self.proposer = proposer
        self.counts = DraftCounts()
        self._max_tokens = max_tokens
        self._cache = cache

    def add_drafts(self, schedule: Schedule) -> None:
        limits = {
            sequence: limit
            for sequence, count in schedule.chunks
            if _is_decoding_alone(sequence, count) and (limit := self._limit(sequence, schedule)) > 0
        }
        for sequence, guesses in self.proposer.propose(limits, schedule).items():
            # The drafts before this one have used up some of the room.
            if draft := guesses[: max(self._limit(sequence, schedule), 0)]:
                schedule.block_copies += self._cache.allocate_draft(sequence, len(draft))
                schedule.drafts[sequence] = draft
                schedule.budget -= len(draft)
                schedule.spare_slots -= len(draft)
        if schedule.drafts:
            schedule.assign_rows()

    def count(self, draft: list[int], accepted: int) -> None:
        drafts, tokens, earlier = self.counts.drafts, self.counts.tokens, self.counts.accepted
        self.counts = DraftCounts(drafts + 1, tokens + len(draft), earlier + accepted)

    def _limit(self, sequence: Sequence, schedule: Schedule) -> int:
        token_room = sequence.request.max_length - len(sequence.tokens) - 1
        block_room = self._cache.longest_draft(sequence)
        return min(self._max_tokens, schedule.budget, schedule.spare_slots, block_room, token_room)


def _is_decoding_alone(sequence: Sequence, count: int) -> bool:
    request = sequence.request
    has_siblings = request.batch_slots > 1 or request.job.beam_width
    return count == sequence.pending == 1 and sequence.generated > 0 and not has_siblings
