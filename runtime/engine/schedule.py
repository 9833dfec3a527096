"""What one step will compute."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Tuple

from .sequence import Request, Sequence

Chunk = Tuple[Sequence, int]
"""A sequence, and how many of its pending tokens to compute."""


@dataclass
class Schedule:
    budget: int = 0
    spare_slots: int = 0
    """Batch slots that are left. Each sequence takes one, and so does each further row of logits."""
    prompt_budget: int = 0
    """How much of the budget may still go to prompts."""
    chunks: list[Chunk] = field(default_factory=list)
    held_up: list[Chunk] = field(default_factory=list)
    """Chunks that wait for an image."""
    block_copies: list[tuple[int, int]] = field(default_factory=list)
    admitted: list[Request] = field(default_factory=list)
    scored: list[Sequence] = field(default_factory=list)
    """Those that want logits for every token of their chunk."""
    drafts: dict[Sequence, list[int]] = field(default_factory=dict)
    """Guessed tokens to compute after a chunk, each with its logits."""
    rows: dict[Sequence, range] = field(default_factory=dict)
    """Each sequence's rows of logits. They belong to the last tokens that the step computes for it."""

    @property
    def tokens(self) -> int:
        return sum([count for _, count in self.chunks]) + sum(map(len, self.drafts.values()))

    def assign_rows(self) -> None:
        end = 0
        for sequence, count in self.chunks:
            start = end
            if self.scored and sequence in self.scored:
                end += count
            elif count == sequence.pending:
                end += 1 + len(self.drafts.get(sequence, ())) if self.drafts else 1
            else:
                continue
            self.rows[sequence] = range(start, end)

    def by_request(self) -> dict[Request, Schedule]:
        parts: dict[Request, Schedule] = {}
        for sequence, count in self.chunks:
            if sequence.is_finished:
                continue
            part = parts.setdefault(sequence.request, Schedule())
            part.chunks.append((sequence, count))
            part.block_copies += [copy for copy in self.block_copies if copy[1] in sequence.blocks]
            if sequence in self.scored:
                part.scored.append(sequence)
            if sequence in self.drafts:
                part.drafts[sequence] = self.drafts[sequence]
        for part in parts.values():
            part.assign_rows()
        return parts
