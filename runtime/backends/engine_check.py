"""Runs a bundle's probe on a backend, as prompts and as decode steps, and compares with the reference logits.

It talks to the backend directly, before there is a scheduler, so no KV block is recorded as used or cached.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Iterator, NamedTuple

import numpy as np

from ..bundle.manifest import BLOCK_SIZE, blocks_for
from ..bundle.reference_logits import ReferenceLogits
from ..options import Capacity
from .step import NO_STATE, Step

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ..text.tokenizer import Tokenizer
    from .interface import Backend

# By the activations' type: the least tolerance, and the multiple of the model's own rounding error that raises it.
# benchmarks/engine_check.py measures the errors of rounding and of faults; docs/tensorrt-internals.md has them.
_TOLERANCES = {"float16": (0.05, 4.0), "bfloat16": (0.1, 4.0), "fp8": (0.25, 2.5), "fp4": (0.6, 1.75)}
_FP8_CACHE_TOLERANCE = 0.3

_DECODE_STEPS = 3
_BATCH_GROWTH = 4
_PROMPT_LENGTHS = 8
_ROWS_COMPARED_PER_STEP = 16
_TOKENS_SHOWN = 3


def tolerance(activations: str, rounding_error: float, kv_cache_dtype: str) -> float:
    """The largest `relative_error` that is put down to rounding."""
    least, margin = _TOLERANCES[activations]
    allowed = max(least, margin * rounding_error)
    return math.hypot(allowed, _FP8_CACHE_TOLERANCE) if kv_cache_dtype == "fp8" else allowed


class Extent(NamedTuple):
    """How much of the check a backend's limits leave room for."""

    length: int
    sequences: int
    step_tokens: int

    @classmethod
    def within(cls, capacity: Capacity, reference: ReferenceLogits) -> Extent:
        length = min(len(reference.token_ids), capacity.max_model_len, capacity.num_blocks * BLOCK_SIZE)
        sequences = min(
            capacity.max_running, capacity.max_num_batched_tokens, capacity.num_blocks // blocks_for(length)
        )
        return cls(length, sequences, min(capacity.max_num_batched_tokens, sequences * length))


@dataclass(frozen=True)
class Comparison:
    """One row of logits beside its reference."""

    error: float
    is_decode: bool
    sequences: int
    position: int
    logits: NDArray[np.float32]

    def describe(self, reference: ReferenceLogits, tokenizer: Tokenizer) -> str:
        """Where it was, and both results."""
        kind = "decode" if self.is_decode else "prompt"
        text = tokenizer.decode(reference.token_ids[: self.position + 1])
        return (
            f"In a {kind} step with a batch of {self.sequences}, after {text!r}:\n"
            f"  expected  {_likeliest(reference.logits[self.position], tokenizer)}\n"
            f"  got       {_likeliest(self.logits, tokenizer)}"
        )


class _Chunk(NamedTuple):
    """The probe's tokens from `start` to `end`, in one sequence of the batch."""

    sequence: int
    start: int
    end: int


def worst_row(
    backend: Backend, reference: ReferenceLogits, allowed: float, whole_inputs: bool = False
) -> Comparison | None:
    """It stops after the first step that is further off than `allowed`. None if the limits let nothing be compared."""
    extent = Extent.within(backend.capacity, reference)
    worst = None
    for batch in _batch_sizes(extent.sequences):
        steps = _whole_probes(batch, extent, reference) if whole_inputs else _schedule(batch, extent)
        for is_decode, chunks in steps:
            step = _step(chunks, reference.token_ids, batch, backend.capacity.max_num_seqs)
            logits = backend.run(step)
            for index in _spread(len(step.logit_rows), _ROWS_COMPARED_PER_STEP):
                position = int(step.positions[step.logit_rows[index]])
                if position == 0:
                    continue  # many models park huge activations on it, and rounding moves it several times as far
                expected = reference.logits[position]
                row = logits.row(index)[: len(expected)]
                error = reference.error_of(position, row)
                if worst is None or error > worst.error:
                    worst = Comparison(error, is_decode, len(chunks), position, row.copy())
            if worst and worst.error > allowed:
                return worst
    return worst


def _batch_sizes(largest: int) -> list[int]:
    """Several, since TensorRT picks other kernels for other sizes."""
    sizes = [1]
    while sizes[-1] < largest:
        sizes.append(min(sizes[-1] * _BATCH_GROWTH, largest))
    return sizes


def _schedule(batch: int, extent: Extent) -> Iterator[tuple[bool, list[_Chunk]]]:
    """Whether each step decodes, and its chunks. The prompts differ in length, so that a mix-up of rows shows."""
    decode_steps = min(_DECODE_STEPS, extent.length // 2)
    longest = extent.length - decode_steps
    prompt_lengths = [longest - sequence % min(_PROMPT_LENGTHS, longest) for sequence in range(batch)]

    chunks: list[_Chunk] = []
    room = extent.step_tokens
    for sequence, length in enumerate(prompt_lengths):
        start = 0
        while start < length:
            end = min(length, start + room)
            chunks.append(_Chunk(sequence, start, end))
            room -= end - start
            start = end
            if room == 0:
                yield False, chunks
                chunks, room = [], extent.step_tokens
    if chunks:
        yield False, chunks

    for decoded in range(decode_steps):
        starts = [length + decoded for length in prompt_lengths]
        yield True, [_Chunk(sequence, start, start + 1) for sequence, start in enumerate(starts)]


def _whole_probes(
    batch: int, extent: Extent, reference: ReferenceLogits
) -> Iterator[tuple[bool, list[_Chunk]]]:
    """In place of `_schedule` for an encoder, in which every row depends on all of the probe."""
    length = len(reference.token_ids)
    if extent.length == length:
        yield (
            False,
            [_Chunk(sequence, 0, length) for sequence in range(min(batch, extent.step_tokens // length))],
        )


def _step(chunks: list[_Chunk], token_ids: list[int], batch: int, max_rows: int) -> Step:
    sequences, starts, ends = np.array(chunks, np.int32).T
    # The sequences' blocks are interleaved, so that none has two in a row unless it is alone.
    tables = sequences[:, None] + batch * np.arange(blocks_for(ends.max()), dtype=np.int32)
    positions = np.concatenate([np.arange(chunk.start, chunk.end, dtype=np.int32) for chunk in chunks])
    chunk_of_token = np.repeat(np.arange(len(chunks)), ends - starts)
    return Step(
        token_ids=np.array(token_ids, np.int32)[positions],
        positions=positions,
        slots=tables[chunk_of_token, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
        query_starts=np.cumsum([0, *(ends - starts)], dtype=np.int32),
        context_lens=ends.copy(),
        block_tables=tables,
        logit_rows=np.array(_spread(len(positions), max_rows), np.int32),
        block_copies=[],
        state_slots=np.stack([np.where(starts, sequences, NO_STATE), sequences], axis=1),
    )


def _spread(count: int, limit: int) -> list[int]:
    """Up to `limit` indices below `count`, evenly spaced and ending with the last."""
    taken = min(count, limit)
    return [(index + 1) * count // taken - 1 for index in range(taken)]


def _likeliest(logits: NDArray[np.float16] | NDArray[np.float32], tokenizer: Tokenizer) -> str:
    not_finite = np.count_nonzero(~np.isfinite(logits))
    if not_finite:
        return f"NaN or infinity in {not_finite} of {len(logits)} logits"
    weights = np.exp(logits.astype(np.float64) - float(logits.max()))
    probabilities = weights / weights.sum()
    best = np.argsort(-probabilities, kind="stable")[:_TOKENS_SHOWN].tolist()
    return ", ".join(f"{tokenizer.decode([token])!r} {probabilities[token]:.1%}" for token in best)
