"""Checks an engine against its bundle's reference logits the first time that it is loaded, and remembers a pass."""

from __future__ import annotations

import hashlib
import logging
from pathlib import Path

from ....trt_plugins.probe import GpuInfo
from ...bundle.bundle import REFERENCE_LOGITS, Bundle
from ...bundle.disk_cache import recall, remember
from ...bundle.manifest import Manifest
from ...bundle.reference_logits import ReferenceLogits
from ...errors import EngineboxError
from ...options import EngineOptions
from ..engine_check import Comparison, Extent, tolerance, worst_row
from ..interface import Backend
from ..sampler_check import sampler_fault

logger = logging.getLogger(__name__)

_DRIVER_VERSION_FILE = Path("/proc/driver/nvidia/version")
_REPORT = "`enginebox doctor --self-test`, whose report belongs in a bug report with this message"
_SKIP = "To run it anyway, at the risk of wrong replies, pass --skip-engine-check (in Python, skip_engine_check=True)."


def check_on_first_load(backend: Backend, bundle: Bundle, options: EngineOptions, gpu: GpuInfo) -> None:
    if REFERENCE_LOGITS not in bundle.manifest.files:
        logger.warning("%s", _what_a_new_export_gains(bundle.manifest))
        return

    reference = ReferenceLogits.load(bundle.path / REFERENCE_LOGITS)
    record = _record_name(bundle, options, gpu)
    covered = (*Extent.within(backend.capacity, reference), int(not options.enforce_eager))
    if _has_passed(record, covered):
        return

    allowed = tolerance(reference.activations, reference.rounding_error, options.kv_cache_dtype)
    if options.kv_cache_dtype == "fp8":
        reference = reference.with_ties_anywhere()
    worst = worst_row(backend, reference, allowed, bundle.manifest.geometry.whole_inputs)
    if worst is None:
        return
    if worst.error > allowed:
        raise EngineboxError(_failure(worst, allowed, reference, bundle, options, backend.description))
    token_count = bundle.manifest.vocabulary.token_count
    if not bundle.manifest.pooling and (fault := sampler_fault(backend, reference.token_ids[0], token_count)):
        raise EngineboxError(
            f"The sampler gives wrong results on {backend.description}: {fault}. Try {_REPORT}. {_SKIP}"
        )
    logger.info("The engine passed its check: error %.3f, where %.3f is allowed", worst.error, allowed)
    remember(record, recall(record) + " ".join(map(str, covered)).encode() + b"\n")


def driver_version() -> str:
    """The kernel module's line. Some containers, and WSL, do not show it."""
    try:
        return _DRIVER_VERSION_FILE.read_text(errors="replace").partition("\n")[0]
    except OSError:
        return "unknown"


def _what_a_new_export_gains(manifest: Manifest) -> str:
    gains = ["a wrong engine is caught on its first load"]
    if manifest.dtype == "float16":
        gains.append("float16 products are summed in float32")
    if manifest.quantization:
        gains.append("quantised weights are multiplied without being widened first")
    return (
        "The engine is not checked, because an earlier release exported this bundle without reference logits. "
        f"If you export {manifest.source.name} again, {', and '.join(gains)}."
    )


def _record_name(bundle: Bundle, options: EngineOptions, gpu: GpuInfo) -> str:
    """In the cache, since a bundle may be read-only. The files' digests stand for the engine."""
    key = bundle.manifest.files, gpu, driver_version(), options.kv_cache_dtype == "fp8"
    return f"checks/{hashlib.sha256(repr(key).encode()).hexdigest()}"


def _has_passed(record: str, covered: tuple[int, ...]) -> bool:
    """A pass under smaller limits, or without CUDA graphs, left part of the engine untried."""
    for line in recall(record).splitlines():
        earlier = [int(word) for word in line.split() if word.isdigit()]
        if len(earlier) == len(covered) and all(then >= now for then, now in zip(earlier, covered)):
            return True
    return False


def _failure(
    worst: Comparison,
    allowed: float,
    reference: ReferenceLogits,
    bundle: Bundle,
    options: EngineOptions,
    description: str,
) -> str:
    from ...text.tokenizer import Tokenizer

    remedies = []
    if not options.enforce_eager:
        remedies.append("--enforce-eager, which runs without CUDA graphs")
    if options.kv_cache_dtype == "fp8":
        remedies.append("--kv-cache-dtype auto: some models' keys do not survive fp8")
    if bundle.manifest.dtype == "float16":
        remedies.append("exporting with --dtype bfloat16, in case the model overflows float16")
    remedies.append("another version of TensorRT, or of the driver")
    remedies.append(_REPORT)
    output = "final states" if bundle.manifest.pooling else "logits"
    example = [] if bundle.manifest.pooling else [worst.describe(reference, Tokenizer(bundle))]
    lines = [
        f"The engine gives wrong results on {description}. Its {output} are off by {worst.error:.2f} of their "
        f"spread, and rounding explains at most {allowed:.2f}.",
        *example,
        "Try:",
        *(f"  - {remedy}" for remedy in remedies),
        _SKIP,
    ]
    return "\n".join(lines)
