"""A draw is one question about one row of logits: which token comes next, or how likely a token is.

The engine describes a step's draws as plain arrays, and the backend answers them wherever the logits are.
host_draws.py defines the answers, and the GPU's kernel follows it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, get_type_hints

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

SAMPLE, SCORE, CANDIDATES = 0, 1, 2
"""The kinds of draw: pick the next token, give the logprob of a known token, or list a beam's best next tokens."""

NO_TOKEN = -1
"""Drawn from a row that holds NaN or has no finite best."""

UNSEEN = -1


class Draw(NamedTuple):
    row: int = 0
    kind: int = SAMPLE
    top_k: int = 0
    """0 keeps all."""
    temperature: float = 0.0
    """0 takes the best."""
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    first_edit: int = 0
    edit_count: int = 0
    mask: int = -1
    """Its row in `Draws.masks`, if a grammar holds it."""
    wants_logprob: int = 0
    top_count: int = 0
    """How many tokens to rank: by their scores for CANDIDATES, and otherwise by the model's own logits."""
    token_id: int = NO_TOKEN
    """For SCORE, the token to score. For SAMPLE, a draft token: unless the draw before picks it, nobody reads
    this draw's answer, and a backend may skip the work."""


DRAW = np.dtype([(name, "<i4" if kind is int else "<f4") for name, kind in get_type_hints(Draw).items()])

EDIT = np.dtype([("token_id", "<i4"), ("bias", "<f4"), ("count", "<i4")])
"""A token whose score changes. `count` is how often it was generated: 0 if it is only in the prompt, or UNSEEN."""

RANKED = np.dtype([("token_id", "<i4"), ("logprob", "<f4"), ("score", "<f4")])


class Draws(NamedTuple):
    records: NDArray[np.void]
    """Of type DRAW."""
    edits: bytes = b""
    """Of type EDIT. Each draw has a run of its own, in the draws' order, which names no token twice."""
    masks: bytes = b""
    """Rows of `mask_bytes`, with a bit set for each token that is allowed."""
    most_ranked: int = 0
    """The largest `top_count`."""


class Drawn(NamedTuple):
    """The answers, in the draws' order."""

    token_ids: list[int]
    logprobs: list[float]
    ranked: NDArray[np.void]
    """[draws, most_ranked] of type RANKED: best first, and the lower id first among equals."""


def mask_bytes(token_count: int) -> int:
    return 4 * -(-token_count // 32)


def most_draws(batch_slots: int) -> int:
    """In one step. A beam takes three: its candidates with and without stop tokens, and its top logprobs."""
    return 3 * batch_slots


def random_key(seed: int, choice: int) -> int:
    return int(_splitmix(np.array([seed], np.uint64))[0]) ^ choice << 32


def keyed_uniforms(keys: NDArray[np.uint64], positions: list[int]) -> NDArray[np.float32]:
    """Numbers in [0, 1) that depend on nothing else, so batching and preemption cannot change them."""
    bits = _splitmix(keys ^ np.array(positions, np.uint64))
    return (bits >> np.uint64(40)).astype(np.float32) * np.float32(2.0**-24)


def _splitmix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)
