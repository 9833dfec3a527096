"""The optimisation profiles of an engine: the input shapes that TensorRT tunes its kernels for."""

from __future__ import annotations

from ...runtime.backends.step import (
    ADAPTER_IDS_NAME,
    IMAGE_ROWS_NAME,
    STATE_SLOTS_NAME,
    input_shapes,
    vision_input_shapes,
)
from ...runtime.bundle.manifest import Manifest, Vision, blocks_for
from ...trt_plugins.profiles import MAX_SEQUENCES, PROFILES

Profile = list[dict[str, tuple[int, ...]]]
"""The inputs' shapes at least, typically and at most."""

# A step with more tokens than this is mostly prompts, which come in few sequences.
_MOST_TYPICAL_SEQUENCES = 256


def decoder_profiles(manifest: Manifest) -> list[Profile]:
    widest_table = blocks_for(manifest.geometry.max_positions)

    def shapes(tokens: int, most_sequences: int, table_width: int) -> dict[str, tuple[int, ...]]:
        sequences = min(tokens, most_sequences)
        result = input_shapes(tokens, sequences, table_width, manifest.geometry.most_rows(tokens, sequences))
        if manifest.geometry.state_sizes:
            result[STATE_SLOTS_NAME] = sequences, 2
        if manifest.lora:
            result[ADAPTER_IDS_NAME] = (tokens,)
        if manifest.vision:
            result[IMAGE_ROWS_NAME] = tokens, manifest.vision.hidden_size
        return result

    return [
        [
            shapes(1, 1, 1),
            shapes(tokens.typical, _MOST_TYPICAL_SEQUENCES, widest_table),
            shapes(tokens.most, MAX_SEQUENCES, widest_table),
        ]
        for tokens in PROFILES
    ]


def vision_profile(vision: Vision) -> Profile:
    return [vision_input_shapes(vision, rows) for rows in (1, -(-vision.max_rows // 2), vision.max_rows)]
