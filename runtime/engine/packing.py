"""Turns a schedule into the arrays that a backend runs."""

from __future__ import annotations

import numpy as np

from ..backends.step import Step
from ..bundle.manifest import BLOCK_SIZE, blocks_for
from .schedule import Schedule


def pack(schedule: Schedule) -> Step:
    """In plain lists: a step on the CPU evicts NumPy's code from the cache, which makes each call of it slow."""
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    query_starts = [0]
    context_lens = []
    logit_rows: list[int] = []
    rows, drafts = schedule.rows, schedule.drafts
    for sequence, count in schedule.chunks:
        tokens, blocks, start = sequence.tokens, sequence.blocks, sequence.computed
        end = start + count
        token_ids += tokens[start:end]
        if drafts and sequence in drafts:
            token_ids += drafts[sequence]
            end += len(drafts[sequence])
        if sequence in rows:
            logit_rows += range(len(token_ids) - len(rows[sequence]), len(token_ids))
        query_starts.append(len(token_ids))
        context_lens.append(end)
        is_long = sequence.request.is_long
        while start < end:
            positions.append(-start if is_long else start)
            slots.append(blocks[start // BLOCK_SIZE] * BLOCK_SIZE + start % BLOCK_SIZE)
            start += 1

    row_bytes = 4 * blocks_for(max(context_lens))
    tables = b"".join([sequence.blocks.tobytes().ljust(row_bytes, b"\0") for sequence, _ in schedule.chunks])
    return Step(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        slots=np.array(slots, np.int32),
        query_starts=np.array(query_starts, np.int32),
        context_lens=np.array(context_lens, np.int32),
        block_tables=np.frombuffer(tables, np.int32).reshape(len(context_lens), row_bytes // 4),
        logit_rows=np.array(logit_rows, np.int32),
        block_copies=schedule.block_copies,
    )
