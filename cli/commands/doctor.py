"""`enginebox doctor`: reports the hardware and libraries found, and the target that they lead to."""

from __future__ import annotations

import platform
from importlib import metadata
from typing import Callable

from ...export.options import require_export_libraries
from ...runtime.backends.cpu.library import chosen_instruction_set
from ...runtime.bundle.disk_cache import cache_root
from ...runtime.errors import EngineboxError
from ...runtime.util.machine import usable_cores, usable_memory
from ...trt_plugins import bindings, extras, probe
from ...trt_plugins.errors import GpuError
from ..models.forecast import print_table, size_text
from ..models.targets import default_target
from ..settings.fields import Settings


def run(settings: Settings) -> None:
    """Fails if `enginebox serve MODEL` could not use the target that it would choose."""
    checks: dict[str, Callable[[], str]] = {
        "enginebox": lambda: f"{_version('enginebox')}, on Python {platform.python_version()}",
        "CPU": lambda: (
            f"{usable_cores()} cores, {chosen_instruction_set()}, {size_text(usable_memory())} of memory"
        ),
        "ONNX Runtime": lambda: _version("onnxruntime"),
        "Export": _export,
        "Driver": _driver,
        "GPU": _gpu,
        "TensorRT": lambda: _tensorrt("tensorrt"),
        "TensorRT-RTX": lambda: _tensorrt("tensorrt-rtx"),
        "cuda-python": lambda: _version("cuda-bindings"),
        "Triton": lambda: _version("triton"),
        "Cache": lambda: str(cache_root()),
    }
    print_table({name: _outcome(check) for name, check in checks.items()})

    target, reason = default_target()
    print(f"\nThe default target is {target}, because {reason}.")
    if target != "cpu":
        try:
            bindings.import_tensorrt(target)
            for module in ("cuda.bindings.driver", "triton"):
                bindings.require(module, target)
        except GpuError as error:
            raise EngineboxError(str(error)) from None


def _outcome(check: Callable[[], str]) -> str:
    try:
        return check()
    except (EngineboxError, GpuError) as error:
        return str(error)


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _export() -> str:
    require_export_libraries()
    return f"transformers {_version('transformers')}; torch, for .bin files: {_version('torch')}"


def _driver() -> str:
    gpu = probe.find_gpu()
    if gpu is None:
        return "none in use"
    try:
        probe.check_usable(gpu)
    except GpuError:
        return f"runs CUDA up to {gpu.cuda}"  # `run` ends with an error that says what is wrong
    return f"runs CUDA up to {gpu.cuda}; the extra for it is {extras.extra_for('tensorrt', gpu)}"


def _gpu() -> str:
    gpu = probe.find_gpu()
    return f"{gpu.name}, {gpu.arch}, {size_text(gpu.memory_bytes)}" if gpu else "none"


def _tensorrt(target: str) -> str:
    if target not in bindings.installed_targets():
        return "not installed"
    cuda_major = extras.cuda_major(target)
    return f"{bindings.import_tensorrt(target).__version__}, for CUDA {cuda_major}"
