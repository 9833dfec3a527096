"""Whether a bundle's engine can run here, found out before TensorRT can fail obscurely."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ....trt_plugins import bindings, probe
from ....trt_plugins.errors import GpuError
from ....trt_plugins.interface import KERNEL_INTERFACE_VERSION
from ...bundle import Bundle
from ...errors import EngineboxError
from ...manifest import EngineInfo


@dataclass(frozen=True)
class Platform:
    trt: Any
    gpu: probe.GpuInfo

    @classmethod
    def for_bundle(cls, bundle: Bundle, target: str) -> Platform:
        return cls.find(target, f"The bundle {bundle.path} holds a TensorRT engine, which")

    @classmethod
    def find(cls, target: str, purpose: str) -> Platform:
        way_out = "Run it where there is one, or use the model's checkpoint with --target cpu."
        try:
            gpu = probe.require_gpu(purpose, way_out)
            bindings.require("cuda.bindings.driver", target)
            return cls(bindings.import_tensorrt(target), gpu)
        except GpuError as error:
            raise EngineboxError(str(error)) from None

    def mismatch(self, engine: EngineInfo) -> str | None:
        built = engine.tensorrt_version, engine.gpu_arch, engine.plugin_version
        here = self.trt.__version__, self.gpu.arch, KERNEL_INTERFACE_VERSION
        if built == here:
            return None
        describe = "TensorRT {}, {} and plugin version {}".format
        return f"The engine was built for {describe(*built)}, but here are {describe(*here)}."


def engine_info(bundle: Bundle) -> EngineInfo:
    if bundle.manifest.engine is None:
        raise EngineboxError(f"The manifest of {bundle.path} describes no engine. Export the model again.")
    return bundle.manifest.engine


def rebuild_hint(bundle: Bundle) -> str:
    return f"Rebuild it for this machine with `enginebox export {bundle.path} -o NEW_FOLDER`."


def matching_platform(bundle: Bundle) -> Platform:
    platform = Platform.for_bundle(bundle, bundle.manifest.target)
    mismatch = platform.mismatch(engine_info(bundle))
    if mismatch:
        raise EngineboxError(f"{mismatch} {rebuild_hint(bundle)}")
    return platform
