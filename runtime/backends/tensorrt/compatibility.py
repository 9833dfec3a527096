"""Whether a bundle's engine can run here, found out before TensorRT can fail obscurely."""

from __future__ import annotations

import logging
import shlex
from dataclasses import dataclass
from typing import Any

import msgspec

from ....trt_plugins import bindings, extras, probe
from ....trt_plugins.errors import GpuError
from ....trt_plugins.interface import KERNEL_INTERFACE_VERSION
from ...bundle.bundle import GRAPH, Bundle
from ...bundle.manifest import EngineInfo
from ...errors import EngineboxError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Platform:
    trt: Any
    gpu: probe.GpuInfo
    cuda_major: int
    """Of the installed TensorRT, which may be older than the driver's."""

    @classmethod
    def for_bundle(cls, bundle: Bundle, target: str) -> Platform:
        return cls.find(target, f"The bundle {bundle.path} holds a TensorRT engine, which")

    @classmethod
    def find(cls, target: str, purpose: str) -> Platform:
        way_out = "Run it where there is one, or use the model's checkpoint with --target cpu."
        try:
            gpu = probe.require_gpu(purpose, way_out)
            if target in bindings.installed_targets():
                extras.check_driver_runs(target, gpu)
            bindings.require("cuda.bindings.driver", target)
            return cls(bindings.import_tensorrt(target), gpu, extras.cuda_major(target))
        except GpuError as error:
            raise EngineboxError(str(error)) from None

    def mismatch(self, engine: EngineInfo) -> str | None:
        here = msgspec.structs.replace(
            engine,
            tensorrt_version=self.trt.__version__,
            gpu_arch=self.gpu.arch,
            cuda_major=self.cuda_major,
            plugin_version=KERNEL_INTERFACE_VERSION,
        )
        if here == engine:
            return None
        return f"The engine was built for {engine.platform}, but here are {here.platform}."


def engine_info(bundle: Bundle) -> EngineInfo:
    if bundle.manifest.engine is None:
        raise EngineboxError(f"The manifest of {bundle.path} describes no engine. Export the model again.")
    return bundle.manifest.engine


def rebuild_hint(bundle: Bundle) -> str:
    if not bundle.has(GRAPH):
        return (
            f"It has no graph to rebuild from, so export {bundle.manifest.source.name} again on this machine."
        )
    return (
        f"Rebuild it for this machine with `enginebox export {shlex.quote(str(bundle.path))} -o NEW_FOLDER`."
    )


def matching_platform(bundle: Bundle) -> Platform:
    platform = Platform.for_bundle(bundle, bundle.manifest.target)
    mismatch = platform.mismatch(engine_info(bundle))
    if mismatch:
        raise EngineboxError(f"{mismatch} {rebuild_hint(bundle)}")
    if not extras.is_confirmed(bundle.manifest.target, platform.gpu):
        logger.warning(
            "TensorRT-RTX asks for CUDA 12.9 (driver 575), and this driver runs CUDA %s. If the engine fails, "
            "install the tensorrt-cu12 extra and pass --target tensorrt.",
            platform.gpu.cuda,
        )
    return platform
