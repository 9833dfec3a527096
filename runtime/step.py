"""One step's inputs, as the arrays that the graph takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from .manifest import BLOCK_SIZE, Vision, blocks_for

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .plan import Plan

INPUT_NAMES = (
    "token_ids",
    "positions",
    "slots",
    "query_starts",
    "context_lens",
    "block_tables",
    "logit_rows",
)
OUTPUT_NAME = "logits"
KV_POOL_NAME = "kv_pool"
# Only in bundles that take pictures: the vision graph's output, and one more input of the decoder.
PICTURE_ROWS_NAME = "picture_rows"

FIRST_PLACEHOLDER = -(1 << 30)


def placeholder(draw_index: int) -> int:
    """Stands for the token of one of the last step's draws, which the device will know before the host does."""
    return FIRST_PLACEHOLDER - draw_index


def input_shapes(tokens: int, sequences: int, table_width: int, rows: int) -> dict[str, tuple[int, ...]]:
    return {
        "token_ids": (tokens,),
        "positions": (tokens,),
        "slots": (tokens,),
        "query_starts": (sequences + 1,),
        "context_lens": (sequences,),
        "block_tables": (sequences, table_width),
        "logit_rows": (rows,),
    }


def vision_input_shapes(vision: Vision, rows: int) -> dict[str, tuple[int, ...]]:
    patches = rows * vision.merge_size**2
    return {"patches": (patches, 3 * vision.patch_size**2), "patch_places": (patches, 2)}


@dataclass(frozen=True)
class Step:
    """T tokens of S sequences, R of which want logits."""

    token_ids: NDArray[np.int32]  # [T]; an id, a placeholder, or -1 - k for row k of picture_rows
    positions: NDArray[np.int32]  # [T], negated past Geometry.short_length
    slots: NDArray[np.int32]  # [T], block * BLOCK_SIZE + offset
    query_starts: NDArray[np.int32]  # [S + 1]
    context_lens: NDArray[np.int32]  # [S], this step's tokens included
    block_tables: NDArray[np.int32]  # [S, M]; entries past a sequence's end are never read
    logit_rows: NDArray[np.int32]  # [R], indices into T
    block_copies: list[tuple[int, int]]  # (from, to), made before anything is written
    picture_rows: NDArray[np.float32] | None = None  # [P, hidden]


def pack(plan: Plan) -> Step:
    """In plain lists: a step on the CPU evicts NumPy's code from the cache, which makes each call of it slow."""
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    query_starts = [0]
    context_lens = []
    logit_rows: list[int] = []
    rows, drafts = plan.rows, plan.drafts
    for sequence, count in plan.chunks:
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
    tables = b"".join([sequence.blocks.tobytes().ljust(row_bytes, b"\0") for sequence, _ in plan.chunks])
    return Step(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        slots=np.array(slots, np.int32),
        query_starts=np.array(query_starts, np.int32),
        context_lens=np.array(context_lens, np.int32),
        block_tables=np.frombuffer(tables, np.int32).reshape(len(context_lens), row_bytes // 4),
        logit_rows=np.array(logit_rows, np.int32),
        block_copies=plan.block_copies,
    )
