"""Loads a draft model, before the model that it guesses for takes the memory that is left."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any, Iterator

import msgspec

from ...backends import open_backend
from ...backends.state_pool import slot_bytes
from ...backends.tensorrt.compatibility import Platform
from ...backends.tensorrt.sizing import token_bytes
from ...bundle.bundle import TOKENIZER, Bundle
from ...errors import EngineboxError
from ...options import EngineOptions
from ...util.machine import usable_memory
from .draft_model import DraftModel
from .draft_runner import DraftRunner

# Drafts pay only while few sequences run, so the draft model needs little room.
_MOST_SEQUENCES = 64
_CACHE_SHARE = 0.05
# For one sequence: its state, a snapshot, and the state that its guesses write.
_SLOTS_PER_SEQUENCE = 3


class _TokenizerModel(msgspec.Struct):
    vocab: Any


class _TokenizerFile(msgspec.Struct):
    model: _TokenizerModel


@contextlib.contextmanager
def about_draft_model() -> Iterator[None]:
    try:
        yield
    except EngineboxError as error:
        raise EngineboxError(f"The speculative model cannot be used. {error}") from None


def check_can_draft(draft: Bundle, bundle: Bundle) -> None:
    names = draft.manifest.source.name, bundle.manifest.source.name
    for name, manifest in zip(names, (draft.manifest, bundle.manifest)):
        if manifest.task != "generate":
            raise EngineboxError(f"{name} does not generate text: its task is {manifest.task}.")
    if (draft.manifest.target == "cpu") != (bundle.manifest.target == "cpu"):
        raise EngineboxError(
            f"{draft.path} is a bundle for {draft.manifest.target}, and the model runs on "
            f"{bundle.manifest.target}. Name its checkpoint instead."
        )
    if draft.manifest.tensor_parallel_size > 1:
        raise EngineboxError(f"{draft.path} has several ranks. Export it without --tensor-parallel-size.")
    is_same_file = draft.manifest.files.get(TOKENIZER) == bundle.manifest.files.get(TOKENIZER)
    if not is_same_file and _ordinary_tokens(draft) != _ordinary_tokens(bundle):
        raise EngineboxError(
            f"{names[0]} has another vocabulary than {names[1]}. Name a smaller model of the same family."
        )


def open_draft_model(bundle: Bundle, options: EngineOptions) -> tuple[DraftModel, EngineOptions]:
    """`options.speculative_model` names a bundle by now. Also returns the options that leave it its memory."""
    assert options.speculative_model is not None
    draft = Bundle.open(options.speculative_model)
    target = draft.manifest.target
    gpu = None if target == "cpu" else Platform.for_bundle(draft, target).gpu
    memory = gpu.memory_bytes if gpu else usable_memory()
    share_name = "gpu_memory_utilization" if gpu else "host_memory_share"
    share = getattr(options, share_name)
    with about_draft_model():
        backend = open_backend(
            draft, _own_options(draft, bundle, options, int(memory * share * _CACHE_SHARE))
        )
        left: dict[str, Any] = {share_name: share - backend.memory_bytes / memory}
        if left[share_name] <= 0:
            backend.close()
            raise EngineboxError("It leaves no memory for the model itself. Name a smaller one.")
    token_count = bundle.manifest.vocabulary.token_count
    runner = DraftRunner(backend, draft.manifest.geometry, token_count, options.enable_prefix_caching)
    return DraftModel(runner), replace(options, **left)


def _own_options(draft: Bundle, bundle: Bundle, options: EngineOptions, cache_bytes: int) -> EngineOptions:
    geometry = draft.manifest.geometry
    length = min(options.context_length(bundle.manifest.geometry), geometry.max_positions)
    sequences = min(options.max_num_seqs, _MOST_SEQUENCES)
    state_slots = None
    if geometry.state_sizes:
        cache_bytes //= 2
        fitting = min(cache_bytes // slot_bytes(geometry), _SLOTS_PER_SEQUENCE * sequences)
        state_slots = max(fitting, _SLOTS_PER_SEQUENCE)
    bytes_per_token = token_bytes(geometry, "float16", length) * (
        2 if draft.manifest.dtype == "float32" else 1
    )
    of_use = options.kv_cache_tokens or sequences * length
    return EngineOptions(
        max_model_len=length,
        max_num_seqs=sequences,
        kv_cache_tokens=max(min(cache_bytes // bytes_per_token, of_use), 1),
        state_slots=state_slots,
        enforce_eager=options.enforce_eager,
        skip_engine_check=options.skip_engine_check,
        threads=options.threads,
    )


def _ordinary_tokens(bundle: Bundle) -> Any:
    """Added tokens are left out: a base model often lacks a few that its tuned sibling has."""
    return msgspec.json.decode(bundle.tokenizer_json, type=_TokenizerFile).model.vocab
