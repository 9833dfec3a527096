"""Answers draws with NumPy. The CPU backend uses this, and it is the definition that the GPU's kernel follows.

A token's score is its logit plus its bias, then the repetition penalty, then the presence and frequency
penalties, then the grammar's mask. Logprobs are the model's own, from before all of that.

To sample, weights are exp((score - max) / temperature). Top-k, top-p and min-p, in that order, each drop the
weights below a threshold, so ties stay together. The token is where the running sum of what is left, in id
order, passes `uniform` times its total.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Callable

import numpy as np

from .draws import CANDIDATES, EDIT, NO_TOKEN, RANKED, SAMPLE, UNSEEN, Draw, Drawn, Draws, mask_bytes

if TYPE_CHECKING:
    from numpy.typing import NDArray

# JSON has no infinity; OpenAI reports impossible tokens this way.
LOWEST_LOGPROB = np.float32(-9999)

_FIRST_NUCLEUS_SIZE = 256


class HostDraws:
    """`drawn` fills up as draws are answered."""

    def __init__(self, draws: Draws, row_at: Callable[[int], NDArray[np.float32]], token_count: int) -> None:
        self._draws = draws
        self._records = list(map(Draw._make, draws.records.tolist()))
        self._row_at = row_at
        self._token_count = token_count
        self._log_totals: dict[int, np.float32] = {}
        count = len(self._records)
        self.drawn = Drawn([NO_TOKEN] * count, [0.0] * count, np.zeros((count, draws.most_ranked), RANKED))

    def answer_all(self) -> Drawn:
        for index in range(len(self._records)):
            self.answer(index)
        return self.drawn

    def answer(self, index: int) -> None:
        draw, drawn = self._records[index], self.drawn
        if draw.kind == SAMPLE and draw.token_id != NO_TOKEN and draw.token_id != drawn.token_ids[index - 1]:
            return
        row = self._row_at(draw.row)
        total = self._log_total(draw.row, row) if draw.wants_logprob else np.float32(0)
        if not math.isfinite(total):
            return

        ranking = row[: self._token_count]
        token = draw.token_id
        if draw.kind == SAMPLE:
            token = sample_token(self._scores(ranking, draw), draw)
        elif draw.kind == CANDIDATES:
            ranking = self._scores(np.maximum(ranking - total, LOWEST_LOGPROB), draw)
            token = int(ranking.argmax())
        if draw.wants_logprob and token != NO_TOKEN:
            drawn.logprobs[index] = float(max(row[token] - total, LOWEST_LOGPROB))
            if draw.top_count:
                best = _best_ids(ranking, draw.top_count)
                ranked = drawn.ranked[index, : draw.top_count]
                ranked["token_id"], ranked["score"] = best, ranking[best]
                ranked["logprob"] = np.maximum(row[best] - total, LOWEST_LOGPROB)
        drawn.token_ids[index] = token

    def _log_total(self, index: int, row: NDArray[np.float32]) -> np.float32:
        """Once for a row, on which a beam has up to three draws."""
        if index not in self._log_totals:
            self._log_totals[index] = np.float32(log_total(row))
        return self._log_totals[index]

    def _scores(self, logits: NDArray[np.float32], draw: Draw) -> NDArray[np.float32]:
        if not draw.edit_count and draw.mask < 0:
            return logits
        scores = logits.copy()
        if draw.edit_count:
            edits = np.frombuffer(self._draws.edits, EDIT, draw.edit_count, draw.first_edit * EDIT.itemsize)
            scores[edits["token_id"]] = _edited(scores[edits["token_id"]], edits, draw)
        if draw.mask >= 0:
            size = mask_bytes(self._token_count)
            bits = np.frombuffer(self._draws.masks, np.uint8, size, draw.mask * size)
            scores[np.unpackbits(bits, count=len(scores), bitorder="little") == 0] = -np.inf
        return scores


def _edited(logits: NDArray[np.float32], edits: NDArray[np.void], draw: Draw) -> NDArray[np.float32]:
    scores = logits + edits["bias"]
    counts = edits["count"].astype(np.float32)
    penalty = np.where(counts == UNSEEN, np.float32(1), np.float32(draw.repetition_penalty))
    scores = np.where(scores > 0, scores / penalty, scores * penalty)
    cost = np.float32(draw.presence_penalty) + np.float32(draw.frequency_penalty) * counts
    return np.where(counts > 0, scores - cost, scores)


def log_total(logits: NDArray[np.float32]) -> float:
    """What to subtract from a logit to get its logprob."""
    peak = logits.max()
    return float(peak + np.log(np.exp(logits - peak).sum()))


def _best_ids(scores: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    if count == 1:  # as evaluation harnesses ask for each prompt token, and far quicker
        return np.array([scores.argmax()])
    contenders = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return contenders[np.argsort(-scores[contenders], kind="stable")[:count]]


def sample_token(scores: NDArray[np.float32], draw: Draw) -> int:
    best = int(scores.argmax())
    if not math.isfinite(scores[best]):
        return NO_TOKEN
    if draw.temperature == 0:
        return best

    weights = np.exp((scores - scores[best]) / np.float32(draw.temperature))
    threshold = max(_threshold(weights, draw.top_k, draw.top_p), draw.min_p)
    candidates = np.flatnonzero(weights >= threshold) if threshold > 0 else None
    running = np.cumsum(weights if candidates is None else weights[candidates], dtype=np.float64)
    index = int(running.searchsorted(draw.uniform * running[-1], side="right"))
    return index if candidates is None else int(candidates[index])


def _threshold(weights: NDArray[np.float32], top_k: int, top_p: float) -> float:
    threshold = 0.0
    if top_k:
        threshold = float(np.partition(weights, -top_k)[-top_k])
        weights = weights[weights >= threshold]
    if top_p >= 1:
        return threshold

    # The nucleus is usually small, so sort only as much of the top as it takes.
    wanted = top_p * weights.sum(dtype=np.float64)
    size = _FIRST_NUCLEUS_SIZE
    while True:
        top = weights if size >= len(weights) else np.partition(weights, -size)[-size:]
        descending = np.sort(top)[::-1]
        index = int(np.cumsum(descending, dtype=np.float64).searchsorted(wanted))
        if index < len(top) or top is weights:
            return float(descending[min(index, len(top) - 1)])
        size *= 16
