"""The steps of `doctor --self-test`. Each is given a scratch folder and the target, and returns what it found."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
from pathlib import Path

from ...export.options import ExportOptions, require_export_libraries
from ...runtime.backends import open_backend
from ...runtime.backends.engine_check import tolerance, worst_row
from ...runtime.backends.sampler_check import sampler_fault
from ...runtime.bundle.bundle import REFERENCE_LOGITS, TOKENIZER, Bundle
from ...runtime.bundle.reference_logits import ReferenceLogits
from ...runtime.errors import EngineboxError
from ...runtime.llm import LLM
from ...runtime.options import EngineOptions
from ...runtime.sampling.params import SamplingParams
from ...runtime.text.tokenizer import Tokenizer

_DTYPE = "bfloat16"
_SEQUENCES = 2
_KV_CACHE_TOKENS = 64


def run_step(name: str, folder: str, target: str) -> str:
    """self_test.py calls this by name, in a child process."""
    # A cache of its own, so that nothing is reused from the user's cache or left in it.
    os.environ["ENGINEBOX_CACHE"] = os.path.join(folder, "cache")
    logging.getLogger("enginebox").setLevel(logging.WARNING)
    return _STEPS[name](Path(folder), target)


def _build(folder: Path, target: str) -> str:
    require_export_libraries()
    from ...export import export
    from ...export.checkpoint.tiny import write_tiny_checkpoint

    write_tiny_checkpoint(folder / "checkpoint")
    bundle = Bundle.open(export(folder / "checkpoint", folder / "bundle", target=target, dtype=_DTYPE))
    if target == "cpu":
        _compute_cpu_reference(folder, bundle)
    else:
        shutil.copy(bundle.path / REFERENCE_LOGITS, folder)
    return (
        f"a {bundle.manifest.geometry.num_layers}-layer Llama with random weights, in {_DTYPE}, for {target}"
    )


def _compute_cpu_reference(folder: Path, bundle: Bundle) -> None:
    """A CPU bundle has no reference logits, and NumPy cannot evaluate its operators.

    So they are worked out from the same model's graph for TensorRT, which can be written without TensorRT.
    """
    from ...export.checkpoint.config import read_config
    from ...export.checkpoint.locate import locate
    from ...export.source_model import SourceModel
    from ...export.verify.reference_run import compute_reference

    checkpoint = locate(str(folder / "checkpoint"))
    model = SourceModel(checkpoint, read_config(checkpoint.folder), ExportOptions("tensorrt", dtype=_DTYPE))
    model.write_graph(folder, gpu_arch="sm80")
    shutil.copy(bundle.path / TOKENIZER, folder)
    compute_reference(folder, bundle.manifest).save(folder / REFERENCE_LOGITS)


def _check(folder: Path, target: str) -> str:
    bundle, reference = Bundle.open(folder / "bundle"), ReferenceLogits.load(folder / REFERENCE_LOGITS)
    options = EngineOptions(max_num_seqs=_SEQUENCES, kv_cache_tokens=_KV_CACHE_TOKENS, skip_engine_check=True)
    allowed = tolerance(reference.activations, reference.rounding_error, options.kv_cache_dtype)
    with contextlib.closing(open_backend(bundle, options)) as backend:
        worst = worst_row(backend, reference, allowed)
        fault = sampler_fault(backend, reference.token_ids[0], bundle.manifest.vocabulary.token_count)
    assert worst is not None
    figures = f"error {worst.error:.3f} in prompts and decode steps, where {allowed:.3f} is allowed"
    if worst.error > allowed:
        raise EngineboxError(f"{figures}. {worst.describe(reference, Tokenizer(bundle))}")
    if fault:
        raise EngineboxError(f"{figures}, but the sampler is wrong: {fault}")
    return figures


def _generate(folder: Path, target: str) -> str:
    """Generates with `LLM`, to cover the scheduler and the sampler, which the check of the logits leaves out."""
    reference = ReferenceLogits.load(folder / REFERENCE_LOGITS)
    # Use the positions at which the likeliest token has the largest lead, so that rounding cannot change the choice.
    ranked = [sorted(row.tolist()) for row in reference.logits]
    by_lead = sorted(range(1, len(ranked)), key=lambda position: ranked[position][-2] - ranked[position][-1])
    positions = by_lead[:_SEQUENCES]
    prompts = [reference.token_ids[: position + 1] for position in positions]
    expected = [int(reference.logits[position].argmax()) for position in positions]

    with LLM(
        folder / "bundle", max_num_seqs=_SEQUENCES, kv_cache_tokens=_KV_CACHE_TOKENS, skip_engine_check=True
    ) as llm:
        results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=1, ignore_eos=True))
    chosen = [result.choices[0].token_ids[0] for result in results]
    if chosen != expected:
        raise EngineboxError(f"greedy sampling chose the tokens {chosen}, and the reference has {expected}")
    return "greedy sampling chose the reference's tokens"


_STEPS = {"build": _build, "check": _check, "generate": _generate}
