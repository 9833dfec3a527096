"""Reference logits and the check against them. The check takes any backend, and the CPU's is the quick one."""

import contextlib
import dataclasses
import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from enginebox.export import export
from enginebox.export.verify import lazy_weights
from enginebox.export.verify.graph_evaluator import evaluate, evaluate_both_ways
from enginebox.export.verify.reference_run import compute_reference
from enginebox.runtime import EngineboxError
from enginebox.runtime.backends import open_backend
from enginebox.runtime.backends.engine_check import tolerance, worst_row
from enginebox.runtime.backends.step import step_over
from enginebox.runtime.bundle.bundle import Bundle
from enginebox.runtime.bundle.reference_logits import relative_error
from enginebox.runtime.options import EngineOptions

from support.checkpoints import edit_tensors, random_ids, save_checkpoint
from support.graphs import write_tensorrt_graph
from support.quantised import QUANTISED, quantising_activations
from support.variants import VARIANTS


def exported(checkpoint, dtype="bfloat16"):
    """The CPU's bundle, and the reference that a TensorRT bundle would hold."""
    bundle = Bundle.open(export(checkpoint, checkpoint / "cpu", dtype=dtype))
    folder = write_tensorrt_graph(checkpoint, checkpoint / "gpu", dtype=dtype).parent
    shutil.copy(bundle.path / "tokenizer.json", folder)
    return bundle, compute_reference(folder, bundle.manifest)


def checked(bundle, reference, on_step=lambda step, capacity: step, **options):
    """The worst row, and whether it passes."""
    allowed = tolerance(reference.activations, reference.rounding_error, "auto")
    options = EngineOptions(**{"threads": 1, "kv_cache_tokens": 2048} | options)
    with contextlib.closing(open_backend(bundle, options)) as backend:
        watched = SimpleNamespace(
            capacity=backend.capacity, run=lambda step: backend.run(on_step(step, backend.capacity))
        )
        worst = worst_row(watched, reference, allowed)
    return worst, worst.error <= allowed


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    checkpoint = tmp_path_factory.mktemp("llama")
    model = save_checkpoint(checkpoint, dtype=torch.bfloat16)
    bundle, reference = exported(checkpoint)
    return SimpleNamespace(checkpoint=checkpoint, model=model, bundle=bundle, reference=reference)


def test_the_reference_is_what_transformers_gives_in_float32(llama):
    reference = llama.reference
    with torch.no_grad():
        expected = llama.model(torch.tensor([reference.token_ids])).logits[0].numpy()
    assert reference.logits.shape == (24, 400)
    assert max(map(relative_error, expected, reference.logits)) < 5e-4  # they are stored in float16
    assert reference.activations == "bfloat16" and 0.005 < reference.rounding_error < 0.05


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"max_model_len": 2},
        {"max_model_len": 5, "max_num_seqs": 3},
        {"max_model_len": 17, "max_num_batched_tokens": 1},
        {"max_num_seqs": 1},
        {"max_num_seqs": 7, "max_num_batched_tokens": 5},
        {"kv_cache_tokens": 1},
        {"kv_cache_tokens": 80},
    ],
    ids=str,
)
def test_it_passes_within_any_limits(llama, limits):
    kinds = set()

    def keeps_to_limits(step, capacity):
        assert len(step.token_ids) <= capacity.max_num_batched_tokens
        assert max(len(step.context_lens), len(step.logit_rows)) <= capacity.max_num_seqs
        assert step.context_lens.max() <= capacity.max_model_len
        assert step.block_tables.max() < capacity.num_blocks
        assert len(set(step.slots)) == len(step.slots)
        arrays = [value for value in vars(step).values() if isinstance(value, np.ndarray)]
        assert all(array.dtype == np.int32 and array.flags.c_contiguous for array in arrays)
        kinds.add("first" if step.positions[0] == 0 else "later")
        return step

    _, passes = checked(llama.bundle, llama.reference, keeps_to_limits, **limits)
    assert passes and kinds == {"first", "later"}


def test_longrope_is_probed_within_its_short_length(tmp_path):
    model_type, changes = VARIANTS["phi3-longrope"]
    save_checkpoint(tmp_path, model_type, **changes | {"original_max_position_embeddings": 10})
    bundle, reference = exported(tmp_path, "float16")
    assert len(reference.token_ids) == 10 and checked(bundle, reference)[1]


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("layers.1.mlp.down_proj", torch.zeros_like),
        ("layers.1.self_attn.q_proj", lambda weight: weight.roll(16, 0)),
        ("layers.0.self_attn.v_proj", lambda weight: 2 * weight),
        ("lm_head", lambda weight: torch.cat([weight[:-32], 0 * weight[-32:]])),
    ],
    ids=["zeroed", "swapped heads", "wrong scale", "last tile"],
)
def test_one_wrong_matrix_fails(llama, tmp_path, name, fault):
    checkpoint = shutil.copytree(llama.checkpoint, tmp_path / "faulty")
    edit_tensors(checkpoint, lambda all: {key: fault(all[key]) if name in key else all[key] for key in all})
    worst, passes = checked(Bundle.open(export(checkpoint, tmp_path / "bundle")), llama.reference)
    assert not passes and not worst.is_decode


def test_a_fault_in_only_the_largest_decode_steps_fails(llama):
    def swaps_rows(step, capacity):
        is_hit = len(step.token_ids) == len(step.context_lens) == 40
        return dataclasses.replace(step, token_ids=np.roll(step.token_ids, 1)) if is_hit else step

    worst, passes = checked(llama.bundle, llama.reference, swaps_rows, max_num_seqs=40)
    assert not passes and worst.is_decode and worst.sequences == 40


def test_the_error_ignores_an_offset_and_sees_past_unused_tokens():
    random = np.random.default_rng(0)
    row, other = 3 * random.standard_normal((2, 5000))
    row[:20] = other[:20] = -1000
    assert relative_error(row, row + 1000) < 1e-4
    assert relative_error(row, other) > 1
    assert relative_error(row, np.where(row == row.max(), np.nan, row)) == np.inf


def test_a_model_that_overflows_float16_is_warned_of(tmp_path, caplog):
    save_checkpoint(tmp_path)
    edit_tensors(tmp_path, lambda all: {key: all[key] * (300 if "mlp" in key else 1) for key in all})
    _, reference = exported(tmp_path, "float16")
    assert "overflows float16. Export it with --dtype bfloat16" in caplog.text
    assert np.isfinite(reference.logits).all() and reference.rounding_error == 0


def test_damaged_weights_are_refused(tmp_path):
    save_checkpoint(tmp_path)
    edit_tensors(tmp_path, lambda all: all | {"model.norm.weight": all["model.norm.weight"] * np.nan})
    with pytest.raises(EngineboxError, match="NaN or infinite logits"):
        exported(tmp_path)


@pytest.mark.parametrize("kind", ["gptq-v2-act-order", "fp8-by-row", "fp8-plain", "nvfp4"])
def test_bands_of_a_quantised_matrix_add_up_to_the_whole(tmp_path, monkeypatch, kind):
    QUANTISED[kind](tmp_path)
    graph, step = write_tensorrt_graph(tmp_path, tmp_path / "gpu"), step_over(random_ids(4), 0, 4)
    whole = evaluate(graph, step)
    monkeypatch.setattr(lazy_weights, "_BAND_VALUES", 7000)
    assert max(map(relative_error, whole, evaluate(graph, step))) < 0.05


@pytest.mark.parametrize(
    ("kind", "activations"), [("nvfp4", "fp4"), ("fp8-by-row", "fp8"), ("nvfp4-weights-only", "bfloat16")]
)
def test_a_quantised_graphs_tolerance_follows_its_activations(llama, tmp_path, kind, activations):
    model = QUANTISED[kind](tmp_path)
    folder = write_tensorrt_graph(tmp_path, tmp_path / "gpu", dtype="bfloat16").parent
    shutil.copy(tmp_path / "tokenizer.json", folder)
    reference = compute_reference(folder, llama.bundle.manifest)
    assert reference.activations == activations

    rounding = contextlib.nullcontext() if activations == "bfloat16" else quantising_activations(model)
    with torch.no_grad(), rounding:
        logits = model(torch.tensor([reference.token_ids])).logits[0].numpy()
    allowed = tolerance(activations, reference.rounding_error, "auto")
    errors, errors_a_row_late = (
        list(map(relative_error, reference.logits[1:], rows)) for rows in (logits[1:], logits)
    )
    assert max(errors) < allowed < max(errors_a_row_late)


def test_evaluating_holds_less_than_one_matrix_in_memory(tmp_path, monkeypatch):
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 3}
    save_checkpoint(tmp_path, dtype=torch.bfloat16, **sizes)
    graph, step = write_tensorrt_graph(tmp_path, tmp_path / "gpu"), step_over(random_ids(4), 0, 4)
    monkeypatch.setattr(lazy_weights, "_BAND_VALUES", 1 << 16)
    evaluate(graph, step)  # imports ONNX's operators
    tracemalloc.start()
    try:
        evaluate_both_ways(graph, step)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * 768 * 2048
