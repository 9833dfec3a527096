"""Puts images into a step. To the scheduler, their rows are prompt tokens like any other."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from ..backends import Backend
from ..backends.step import Step
from ..bundle.manifest import Vision
from ..protocol import PromptImage
from .schedule import Schedule

if TYPE_CHECKING:
    from numpy.typing import NDArray


def vision_inputs(image: PromptImage, vision: Vision) -> dict[str, NDArray[np.float32]]:
    merge = vision.merge_size
    line, column, down, across = np.indices((image.lines, image.columns, merge, merge)).reshape(4, -1)
    places = np.stack([line * merge + down, column * merge + across], axis=1)
    patches = np.frombuffer(image.patches, np.float32).reshape(len(places), -1)
    return {"patches": patches, "patch_places": places.astype(np.float32)}


class ImageRows:
    """An image is encoded when a step first needs a row of it, so one in the prefix cache never is."""

    def __init__(self, backend: Backend, vision: Vision) -> None:
        self._backend = backend
        self._vision = vision
        # Images that the last step left part-way through.
        self._unfinished: dict[tuple[bytes, int], NDArray[np.float32]] = {}

    def added_to(self, step: Step, schedule: Schedule) -> Step:
        encoded = self._unfinished
        unfinished = {}
        pieces: list[NDArray[np.float32]] = []
        for index, (sequence, count) in enumerate(schedule.chunks):
            if not sequence.request.job.images:
                continue
            for image in sequence.request.images_within(sequence.computed, sequence.computed + count):
                offsets = _positions(image) - sequence.computed
                first, end = offsets.searchsorted([0, count])
                if first == end:
                    continue
                key = image.digest, image.columns
                if key not in encoded:
                    encoded[key] = self._backend.encode_image(vision_inputs(image, self._vision))
                if end < len(offsets):
                    unfinished[key] = encoded[key]
                rows = sum(map(len, pieces)) + np.arange(end - first)
                step.token_ids[step.query_starts[index] + offsets[first:end]] = -1 - rows
                pieces.append(encoded[key][first:end])
        self._unfinished = unfinished
        return dataclasses.replace(step, image_rows=np.concatenate(pieces)) if pieces else step


def _positions(image: PromptImage) -> NDArray[np.intp]:
    """Of its rows in the prompt. After each line comes a token that is no row of it."""
    line, column = np.indices((image.lines, image.columns)).reshape(2, -1)
    return image.start + line * (image.columns + 1) + column
