"""Turns a schedule into the arrays that a backend runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..backends.step import NO_ADAPTER, Step
from ..bundle.manifest import BLOCK_SIZE, blocks_for
from ..options import Capacity
from .schedule import Schedule

if TYPE_CHECKING:
    from numpy.typing import NDArray


def pack(schedule: Schedule, capacity: Capacity) -> Step:
    """In plain lists: a step on the CPU evicts NumPy's code from the cache, which makes each call of it slow."""
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    query_starts = [0]
    context_lens = []
    logit_rows: list[int] = []
    rows, drafts, groups = schedule.rows, schedule.drafts, len(capacity.windows)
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
            if groups == 1:
                slots.append(blocks[start // BLOCK_SIZE] * BLOCK_SIZE + start % BLOCK_SIZE)
            start += 1

    row_bytes = 4 * groups * blocks_for(max(context_lens))
    joined = b"".join([sequence.blocks.tobytes().ljust(row_bytes, b"\0") for sequence, _ in schedule.chunks])
    tables: NDArray[np.int32] = np.frombuffer(joined, np.int32).reshape(len(context_lens), row_bytes // 4)
    if groups > 1:
        tables = tables.reshape(len(tables), -1, groups).transpose(2, 0, 1)
    state_slots = None
    if capacity.num_state_slots:
        pairs = [(sequence.state, sequence.next_state) for sequence, _ in schedule.chunks]
        state_slots = np.array(pairs, np.int32)
    return Step(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        slots=np.array(slots, np.int32) if groups == 1 else _slots_by_group(tables, positions, query_starts),
        query_starts=np.array(query_starts, np.int32),
        context_lens=np.array(context_lens, np.int32),
        block_tables=tables,
        logit_rows=np.array(logit_rows, np.int32),
        block_copies=schedule.block_copies,
        state_slots=state_slots,
        adapter_ids=_adapter_ids(schedule, query_starts),
    )


def _adapter_ids(schedule: Schedule, query_starts: list[int]) -> NDArray[np.int32] | None:
    ids = [sequence.request.adapter_id for sequence, _ in schedule.chunks]
    return None if max(ids) == NO_ADAPTER else np.repeat(np.array(ids, np.int32), np.diff(query_starts))


def _slots_by_group(
    tables: NDArray[np.int32], positions: list[int], query_starts: list[int]
) -> NDArray[np.int32]:
    owners = np.repeat(np.arange(tables.shape[1]), np.diff(query_starts))
    indices, offsets = np.divmod(np.abs(np.array(positions, np.int32)), BLOCK_SIZE)
    return np.ascontiguousarray(tables[:, owners, indices] * BLOCK_SIZE + offsets)
