"""Puts images into a step. To the scheduler, their rows are prompt tokens like any other."""

from __future__ import annotations

import dataclasses
from concurrent import futures
from typing import TYPE_CHECKING, Iterable

import numpy as np

from ..backends import Backend
from ..backends.step import Step
from ..bundle.manifest import Vision
from ..protocol import PromptImage
from .schedule import Chunk, Schedule
from .sequence import Request

if TYPE_CHECKING:
    from numpy.typing import NDArray


def vision_inputs(image: PromptImage, vision: Vision) -> dict[str, NDArray[np.float32]]:
    merge = vision.merge_size
    line, column, down, across = np.indices((image.lines, image.columns, merge, merge)).reshape(4, -1)
    places = np.stack([line * merge + down, column * merge + across], axis=1)
    patches = np.frombuffer(image.patches, np.float32).reshape(len(places), -1)
    return {"patches": patches, "patch_places": places.astype(np.float32)}


class ImageRows:
    """An image is encoded when a step first wants a row of it, so one in the prefix cache never is.

    That happens beside the steps, and holds up only the prompts that have the image.
    """

    def __init__(self, backend: Backend, vision: Vision) -> None:
        self._backend = backend
        self._vision = vision
        self._encoded: dict[tuple[bytes, int], futures.Future[NDArray[np.float32]]] = {}

    def ready_parts(self, chunks: list[Chunk]) -> list[Chunk]:
        """Starts on the images in one request's chunks, and cuts each chunk before the first that is not done."""
        counts = []
        for sequence, count in chunks:
            images = sequence.request.images_within(sequence.computed, sequence.computed + count)
            awaited = [image.start for image in images if not self._encoding(image).done()]
            counts.append(awaited[0] - sequence.computed if awaited else count)
        # Siblings must get their logits in the same step, so none goes on without the others.
        if len(chunks) > 1 and counts != [count for _, count in chunks]:
            return []
        return [(sequence, count) for (sequence, _), count in zip(chunks, counts) if count > 0]

    def wait(self, seconds: float) -> None:
        """Until the next image is done, if any is under way."""
        under_way = [encoding for encoding in self._encoded.values() if not encoding.done()]
        if under_way:
            futures.wait(under_way, seconds, futures.FIRST_COMPLETED)

    def keep_only_for(self, requests: Iterable[Request]) -> None:
        if not self._encoded:
            return
        wanted = {
            _key(image)
            for request in requests
            for image in request.job.images
            if any(sequence.computed < image.end for sequence in request.sequences)
        }
        for key in self._encoded.keys() - wanted:
            self._encoded.pop(key).cancel()

    def added_to(self, step: Step, schedule: Schedule) -> Step:
        pieces: list[NDArray[np.float32]] = []
        for index, (sequence, count) in enumerate(schedule.chunks):
            if not sequence.request.job.images:
                continue
            for image in sequence.request.images_within(sequence.computed, sequence.computed + count):
                offsets = _positions(image) - sequence.computed
                first, end = offsets.searchsorted([0, count])
                if first == end:
                    continue
                rows = sum(map(len, pieces)) + np.arange(end - first)
                step.token_ids[step.query_starts[index] + offsets[first:end]] = -1 - rows
                pieces.append(self._encoding(image).result()[first:end])
        return dataclasses.replace(step, image_rows=np.concatenate(pieces)) if pieces else step

    def _encoding(self, image: PromptImage) -> futures.Future[NDArray[np.float32]]:
        key = _key(image)
        if key not in self._encoded:
            self._encoded[key] = self._backend.encode_image(vision_inputs(image, self._vision))
        return self._encoded[key]


def _key(image: PromptImage) -> tuple[bytes, int]:
    return image.digest, image.columns


def _positions(image: PromptImage) -> NDArray[np.intp]:
    """Of its rows in the prompt. After each line comes a token that is no row of it."""
    line, column = np.indices((image.lines, image.columns)).reshape(2, -1)
    return image.start + line * (image.columns + 1) + column
