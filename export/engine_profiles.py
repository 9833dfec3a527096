"""The optimisation profiles of an engine: the input shapes that TensorRT tunes its kernels for."""

from __future__ import annotations

from ..runtime.manifest import Manifest, Vision, blocks_for
from ..runtime.step import PICTURE_ROWS_NAME, input_shapes, vision_input_shapes

Profile = list[dict[str, tuple[int, ...]]]
"""The inputs' shapes at least, typically and at most."""

MAX_TOKENS = 8192
MAX_SEQUENCES = 1024

# (tokens, sequences) at least, typically and at most. The backend knows them by their place in this list.
_PROFILES = (
    ((1, 1), (32, 32), (MAX_SEQUENCES, MAX_SEQUENCES)),  # decode
    ((1, 1), (2048, 64), (MAX_TOKENS, MAX_SEQUENCES)),  # mixed
)


def decoder_profiles(manifest: Manifest) -> list[Profile]:
    widest_table = blocks_for(manifest.geometry.max_positions)
    profiles = []
    for sizes, picture_rows in zip(_PROFILES, (1, MAX_TOKENS), strict=True):
        profile = [
            input_shapes(tokens, sequences, width, rows=sequences)
            for (tokens, sequences), width in zip(sizes, (1, widest_table, widest_table), strict=True)
        ]
        if manifest.vision:
            for shapes, rows in zip(profile, (1, 1, picture_rows), strict=True):
                shapes[PICTURE_ROWS_NAME] = rows, manifest.vision.hidden_size
        profiles.append(profile)
    return profiles


def vision_profile(vision: Vision) -> Profile:
    return [vision_input_shapes(vision, rows) for rows in (1, -(-vision.max_rows // 2), vision.max_rows)]
