"""Takes the sampler's place in a model that embeds or scores: from tokens' final states to one vector for each input.

It works on the host, for both backends, and on one input at a time, so a result never depends on its batch.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Callable, Iterator

import numpy as np

from ..backends import Logits
from ..backends.step import Step
from ..bundle.bundle import HEAD, Bundle
from ..bundle.manifest import Activation, Pooling, PoolingMode
from ..errors import EngineboxError
from ..protocol import Job
from .schedule import Schedule
from .sequence import Sequence

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Floats = NDArray[np.float32]

ACTIVATIONS: dict[Activation, Callable[[Floats], Floats]] = {
    "identity": lambda values: values,
    "relu": lambda values: np.maximum(values, 0),
    "sigmoid": lambda values: np.exp(-np.logaddexp(0, -values)),
    "tanh": np.tanh,
}


class Pooler:
    def __init__(self, bundle: Bundle, pooling: Pooling) -> None:
        self._pooling = pooling
        self._max_positions = bundle.manifest.geometry.max_positions
        self._dense = []
        if pooling.dense:
            with np.load(bundle.path / HEAD) as head:
                for index, activation in enumerate(pooling.dense):
                    self._dense.append((head[f"{index}.weight"], head[f"{index}.bias"], activation))

    def prepared(self, step: Step, schedule: Schedule) -> Step:
        """The step with an encoder's positions, and with a row of output for each token that is pooled."""
        positions = step.positions.copy()
        rows: list[int] = []
        for (sequence, _), end in zip(schedule.chunks, step.query_starts[1:].tolist()):
            if sequence not in schedule.rows:
                continue
            job = sequence.request.job
            start = end - len(job.prompt)
            pooled = self._pooled_tokens(job)
            rows += range(start + pooled.start, start + pooled.stop)
            if self._pooling.padding_id in job.prompt:
                is_padding = step.token_ids[start:end] == self._pooling.padding_id
                positions[start:end] = np.where(is_padding, self._max_positions, np.cumsum(~is_padding) - 1)
            if job.second_text:
                positions[start + job.second_text : end] += self._max_positions + 1
        return replace(step, positions=positions, logit_rows=np.array(rows, np.int32))

    def states(self, schedule: Schedule, output: Logits) -> Iterator[tuple[Sequence, Floats]]:
        """Each input that the step has finished, with the final states of its pooled tokens."""
        counts = [len(self._pooled_tokens(sequence.request.job)) for sequence in schedule.rows]
        states = output.rows(sum(counts))
        start = 0
        for sequence, count in zip(schedule.rows, counts):
            yield sequence, states[start : start + count]
            start += count

    def vector(self, job: Job, states: Floats) -> Floats:
        vector = np.concatenate([_pooled(mode, states, job.first_pooled) for mode in self._pooling.modes])
        for weight, bias, activation in self._dense:
            vector = ACTIVATIONS[activation](weight @ vector + bias)
        if not np.isfinite(vector).all():
            raise EngineboxError(
                "the model gave NaN or infinity. If it overflows float16, export it with --dtype bfloat16."
            )
        return vector

    def _pooled_tokens(self, job: Job) -> range:
        modes, length = self._pooling.modes, len(job.prompt)
        if modes == ("lasttoken",):
            return range(length - 1, length)
        return range(job.first_pooled, job.first_pooled + 1 if modes == ("cls",) else length)


def _pooled(mode: PoolingMode, states: Floats, first_position: int) -> Floats:
    if mode in ("cls", "lasttoken"):
        return states[0 if mode == "cls" else -1]
    if mode == "max":
        return states.max(0)
    if mode == "weightedmean":
        weights = np.arange(first_position + 1, first_position + 1 + len(states), dtype=np.float32)
        return (states * weights[:, None]).sum(0) / weights.sum()
    return states.sum(0) / (len(states) if mode == "mean" else len(states) ** 0.5)
