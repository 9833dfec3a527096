"""Chooses the target (the CPU or one of the two TensorRTs) if the user has not, and checks --gpu-arch."""

from __future__ import annotations

import logging

from ...export.checkpoint.files import config_file
from ...export.checkpoint.locate import locate_config
from ...export.options import ExportOptions, spelled_arch
from ...runtime.bundle.bundle import is_bundle
from ...runtime.errors import EngineboxError
from ...trt_plugins import bindings, extras, probe
from ...trt_plugins.errors import GpuError
from ...trt_plugins.interface import SHARED_MEMORY_BYTES
from ..settings.fields import Settings

logger = logging.getLogger(__name__)

_RUNNER_FOR = {"generate": "generate", "embed": "pooling"}


def default_target() -> tuple[str, str]:
    """Returns the target and the reason for it. An unusable GPU is an error, which falling back would hide."""
    try:
        gpu = probe.find_gpu()
        if gpu is None:
            return "cpu", "no NVIDIA GPU was found"
        probe.check_usable(gpu)
        return _installed_target(gpu), f"there is a GPU ({gpu.name}, {gpu.arch})"
    except GpuError as error:
        raise EngineboxError(str(error)) from None


def _installed_target(gpu: probe.GpuInfo) -> str:
    installed = bindings.installed_targets()
    if not installed:
        raise GpuError(f"There is a GPU ({gpu.name}), but no TensorRT. {extras.install_hint('tensorrt')}")
    target = installed[0]
    if target == "tensorrt-rtx" and gpu.arch not in bindings.RTX_ARCHITECTURES:
        raise GpuError(
            f"The GPU {gpu.name} is {gpu.arch}, which TensorRT-RTX does not support. Mainline TensorRT does. "
            f"{extras.install_hint('tensorrt')}"
        )
    extras.check_driver_runs(target, gpu)
    if not extras.is_confirmed(target, gpu):
        raise GpuError(
            f"The NVIDIA driver runs CUDA {gpu.cuda}, and TensorRT-RTX asks for CUDA 12.9 (driver 575), so it is "
            f"tried only with --target tensorrt-rtx. Mainline TensorRT runs here. {extras.install_hint('tensorrt')}"
        )
    return target


def export_options(settings: Settings) -> ExportOptions:
    target = settings.target
    if target is None:
        target, reason = default_target()
        logger.info("The target is %s, because %s", target, reason)
    size = 1 if settings.tensor_parallel_size is None else settings.tensor_parallel_size
    runner = _RUNNER_FOR.get(settings.task, "auto") if settings.runner == "auto" else settings.runner
    return settings.options(
        ExportOptions, target=target, tensor_parallel_size=size, runner=runner, quantize=_quantize(settings)
    )


def _quantize(settings: Settings) -> str | None:
    """--quantization names the checkpoint's own format, except that fp8 also asks to round a plain one."""
    if settings.quantization is None:
        return settings.quantize
    from ...export.checkpoint.overrides import with_overrides
    from ...export.checkpoint.quantization_config import take_quantization
    from ...export.checkpoint.stored_config import read_stored_config

    assert settings.model is not None
    folder = locate_config(settings.model, settings.revision, settings.download_dir)
    if is_bundle(folder):
        return settings.quantize
    file = config_file(folder)
    config = with_overrides(read_stored_config(file), settings.hf_overrides or {})
    stored = (take_quantization(config, file) or {}).get("quant_method")
    if stored is None and settings.quantization == "fp8" and settings.quantize in (None, "fp8"):
        return "fp8"
    if str(stored).lower() != settings.quantization:
        state = f"stored as {stored}" if stored else "not quantised; --quantize rounds a plain checkpoint"
        raise EngineboxError(f"Drop --quantization {settings.quantization}. {settings.model} is {state}.")
    return settings.quantize


def forecast_arch(settings: Settings) -> str | None:
    """The architecture that --gpu-arch names, or else that of this machine's GPU, if there is one."""
    if not settings.gpu_arch:
        gpu = probe.gpu_at_hand()
        return gpu.arch if gpu else None
    arch = spelled_arch(settings.gpu_arch)
    if arch not in SHARED_MEMORY_BYTES:
        raise EngineboxError(f"--gpu-arch must be one of {', '.join(SHARED_MEMORY_BYTES)}, not {arch}.")
    return arch


def refuse_other_gpu(settings: Settings) -> None:
    if not settings.gpu_arch or settings.target == "cpu":
        return
    gpu = probe.gpu_at_hand()
    if gpu and gpu.arch != spelled_arch(settings.gpu_arch):
        raise EngineboxError(
            f"--gpu-arch {settings.gpu_arch} cannot be served on this GPU ({gpu.name}, {gpu.arch}). "
            "Drop it, or build for the other GPU with `enginebox export`."
        )
