"""What fits in a KV pool whose groups of layers may have windows."""

from __future__ import annotations

from typing import Sequence

from ..bundle.manifest import BLOCK_SIZE, blocks_for
from ..options import Capacity


def peak_blocks(windows: Sequence[int | None], blocks: int, sequences: int, step_tokens: int) -> int:
    """The most that a request holds at once over all groups, if a group with no window holds `blocks` of it."""
    total = 0
    for window in windows:
        if window is None:
            total += blocks
        else:
            # The window, and a step's tokens, which may begin and end inside a block.
            total += min(blocks, sequences * (blocks_for(window - 1) + 2) + step_tokens // BLOCK_SIZE)
    return total


def blocks_for_a_step(step_tokens: int, sequences: int) -> int:
    """All that a model with `Geometry.whole_inputs` can use, since it keeps nothing from one step to the next."""
    return blocks_for(step_tokens) + min(sequences, step_tokens)


def shared_prompt_blocks(prompt_length: int) -> int:
    """Full blocks before the prompt's last token, which must be computed to get its logits."""
    return (prompt_length - 1) // BLOCK_SIZE


def blocks_per_choice(capacity: Capacity, shared: int, width: int) -> int:
    """How long each choice of a request can grow, if it is alone and its choices share their first blocks."""
    fits, too_many = shared, max(capacity.num_blocks, blocks_for(capacity.max_model_len)) + 1
    while too_many - fits > 1:
        middle = (fits + too_many) // 2
        blocks = shared + width * (middle - shared)
        needed = peak_blocks(capacity.windows, blocks, width, capacity.max_num_batched_tokens)
        if needed <= capacity.blocks_of_all_groups:
            fits = middle
        else:
            too_many = middle
    return fits


def longest_sequence(capacity: Capacity) -> int:
    return blocks_per_choice(capacity, 0, 1) * BLOCK_SIZE


def long_sequences_text(capacity: Capacity) -> str:
    """How many of the longest sequences can be decoded together."""
    length = min(longest_sequence(capacity), capacity.max_model_len)
    count = capacity.blocks_of_all_groups // peak_blocks(capacity.windows, blocks_for(length), 1, 0)
    return f"{count * length} tokens, as {count} {'sequence' if count == 1 else 'sequences'} of {length}"
