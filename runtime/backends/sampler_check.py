"""Has a backend draw from one row of its own logits, and compares with the host's answers for that row."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..sampling.draws import DRAW, EDIT, Draw, Draws, mask_bytes
from ..sampling.host_draws import HostDraws
from .step import step_over

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .interface import Backend

# Of a logprob, and of the probability before a token. A device sums in another order, and in float32.
_ROUNDING = 1e-3
_BEST_TOKENS = 5
_EVERY_OTHER_TOKEN = b"\x55"


def sampler_fault(backend: Backend, token_id: int, token_count: int) -> str | None:
    """Both results, if they differ. The row is the one that follows `token_id`."""
    logits = backend.run(step_over([token_id], 0, 1))
    row = logits.row(0).copy()
    drawn = logits.draw(_draws(row[:token_count]))()
    lowest, expected, highest = (
        HostDraws(_draws(row[:token_count], shift), lambda _: row, token_count).answer_all()
        for shift in (-_ROUNDING, 0, _ROUNDING)
    )
    bounds = zip(lowest.token_ids, drawn.token_ids, highest.token_ids)
    if not all(low <= token <= high for low, token, high in bounds):
        return f"it drew the tokens {drawn.token_ids}, and the host {expected.token_ids}"
    best, expected_best = drawn.ranked[0], expected.ranked[0]
    has_same_tokens = np.array_equal(best["token_id"], expected_best["token_id"])
    if not has_same_tokens or not np.allclose(best["logprob"], expected_best["logprob"], atol=_ROUNDING):
        return f"its top logprobs are {best.tolist()}, and the host's {expected_best.tolist()}"
    return None


def _draws(row: NDArray[np.float32], shift: float = 0) -> Draws:
    """Three, for which even one batch slot has room. `shift` moves their random numbers."""
    count = min(_BEST_TOKENS, len(row) - 1)
    edits = np.zeros(count, EDIT)
    edits["token_id"] = np.argpartition(row, -count)[-count:]
    edits["count"] = range(count)
    penalised = Draw(edit_count=count, repetition_penalty=1.1, frequency_penalty=0.2)
    records = [
        Draw(wants_logprob=True, top_count=count),
        Draw(temperature=1, uniform=0.3 + shift, mask=0),
        penalised._replace(temperature=2, top_k=count, top_p=0.9, uniform=0.6 + shift),
    ]
    return Draws(np.array(records, DRAW), edits.tobytes(), _EVERY_OTHER_TOKEN * mask_bytes(len(row)), count)
