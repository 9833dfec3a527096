"""What a request changes in the model's scores before a token is chosen."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .messages import Job
from .sequence import Sequence

if TYPE_CHECKING:
    from numpy.typing import NDArray


def has_penalties(job: Job) -> bool:
    return bool(
        job.logit_bias or job.presence_penalty or job.frequency_penalty or job.repetition_penalty != 1
    )


def penalised(row: NDArray[np.float32], sequence: Sequence) -> NDArray[np.float32]:
    job = sequence.request.job
    scores = row.copy()
    if job.logit_bias:
        scores[list(job.logit_bias)] += np.array(list(job.logit_bias.values()), np.float32)
    if job.repetition_penalty != 1:
        seen = np.unique(sequence.tokens)
        penalty = np.float32(job.repetition_penalty)
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    if (job.presence_penalty or job.frequency_penalty) and sequence.generated:
        produced, counts = np.unique(sequence.tokens[len(job.prompt) :], return_counts=True)
        scores[produced] -= (job.presence_penalty + job.frequency_penalty * counts).astype(np.float32)
    if sequence.generated < job.min_tokens:
        scores[job.stop_token_ids] = -np.inf
    return scores
