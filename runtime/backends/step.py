"""One step's inputs, as the arrays that the graph takes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ..bundle.manifest import BLOCK_SIZE, Vision, blocks_for

if TYPE_CHECKING:
    from numpy.typing import NDArray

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
# Only in graphs with recurrent layers.
STATE_SLOTS_NAME = "state_slots"
# Only in graphs with room for LoRA adapters. The table and the weights are the CPU's form of them.
ADAPTER_IDS_NAME = "adapter_ids"
ADAPTER_TABLE_NAME = "adapter_table"
ADAPTER_WEIGHTS_NAME = "adapter_weights"
ADAPTER_STRIP_WIDTH = 16
# Only on the CPU, as are the state pools. On a GPU the backend hands their addresses to the plugins.
KV_POOL_NAME = "kv_pool"
KV_PLACES_NAME = "kv_places"
# Only in bundles that take images: the vision graph's output, and one more input of the decoder.
# Stored graphs know it by this name.
IMAGE_ROWS_NAME = "picture_rows"

FIRST_PLACEHOLDER = -(1 << 30)
NO_BLOCK = NO_STATE = NO_ADAPTER = -1


def state_pool_name(layer: int) -> str:
    return f"state_pool_{layer}"


def adapter_matrix_names(site: int) -> tuple[str, str]:
    """The inputs through which a TensorRT engine takes the adapters' A and B."""
    return f"adapter_a_{site}", f"adapter_b_{site}"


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
    """T tokens of S sequences, R of which want logits.

    With G groups of layers (see kv_layout.py), `slots` is [G, T] and `block_tables` is [G, S, M].
    """

    token_ids: NDArray[np.int32]  # [T]; an id, a placeholder, or -1 - k for row k of image_rows
    positions: NDArray[np.int32]  # [T], negated past Geometry.short_length
    slots: NDArray[np.int32]  # [T], block * BLOCK_SIZE + offset
    query_starts: NDArray[np.int32]  # [S + 1]
    context_lens: NDArray[np.int32]  # [S], this step's tokens included
    block_tables: NDArray[np.int32]  # [S, M]; never read past a sequence's end or before its window
    logit_rows: NDArray[np.int32]  # [R], indices into T
    block_copies: list[tuple[int, int]]  # (from, to), made before anything is written
    image_rows: NDArray[np.float32] | None = None  # [P, hidden]
    state_slots: NDArray[np.int32] | None = None  # [S, 2]: read from (NO_STATE: zeros), and written to
    adapter_ids: NDArray[np.int32] | None = None  # [T], an id or NO_ADAPTER; None if no token has one

    @property
    def adapter_of_each_token(self) -> NDArray[np.int32]:
        if self.adapter_ids is None:
            return np.full(len(self.token_ids), NO_ADAPTER, np.int32)
        return self.adapter_ids

    def in_groups(self, count: int) -> Step:
        """Lets a caller with one block table run any model: its block b is block b * count + g of group g."""
        if count == 1 or self.slots.ndim == 2:
            return self
        groups = np.arange(count, dtype=np.int32)
        blocks, offsets = np.divmod(self.slots, BLOCK_SIZE)
        return replace(
            self,
            slots=(blocks * count + groups[:, None]) * BLOCK_SIZE + offsets,
            block_tables=self.block_tables * count + groups[:, None, None],
            block_copies=[
                (source * count + group, to * count + group)
                for source, to in self.block_copies
                for group in range(count)
            ],
        )


def step_over(token_ids: list[int], start: int, end: int) -> Step:
    """One sequence's tokens from `start` to `end`, with logits for each."""
    positions = np.arange(start, end, dtype=np.int32)
    return Step(
        token_ids=np.array(token_ids[start:end], np.int32),
        positions=positions,
        slots=positions,
        query_starts=np.array([0, end - start], np.int32),
        context_lens=np.array([end], np.int32),
        block_tables=np.arange(blocks_for(end), dtype=np.int32)[None],
        logit_rows=np.arange(end - start, dtype=np.int32),
        block_copies=[],
        state_slots=np.array([[0 if start else NO_STATE, 0]], np.int32),
    )
