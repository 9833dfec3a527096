"""The choices that shape a bundle."""

from __future__ import annotations

import importlib.util
import re
import sys
from dataclasses import dataclass

from ..runtime.errors import EngineboxError
from ..runtime.options import flag

TARGETS = ("cpu", "tensorrt", "tensorrt-rtx")
DTYPES = ("auto", "float32", "float16", "bfloat16")
QUANTIZATIONS = ("int8", "int4", "fp8")


@dataclass(frozen=True)
class ExportOptions:
    target: str = "cpu"
    dtype: str = "auto"
    gpu_arch: str | None = None
    quantize: str | None = None
    language_model_only: bool = False

    def __post_init__(self) -> None:
        for name, allowed in (("target", TARGETS), ("dtype", DTYPES)):
            if getattr(self, name) not in allowed:
                raise EngineboxError(
                    f"{flag(name)} must be one of {', '.join(allowed)}, not {getattr(self, name)}."
                )
        if self.quantize not in (None, *QUANTIZATIONS):
            raise EngineboxError(
                f"--quantize must be one of {', '.join(QUANTIZATIONS)}, not {self.quantize}."
            )
        if self.target == "cpu" and self.quantize == "fp8":
            raise EngineboxError(
                "--quantize fp8 is for TensorRT. On the CPU, int8 is as small, and more exact."
            )
        if self.target == "cpu" and self.gpu_arch:
            raise EngineboxError(
                "--gpu-arch means nothing to the CPU target. Add --target tensorrt-rtx, or drop it."
            )
        if self.target != "cpu" and self.dtype == "float32":
            raise EngineboxError("The GPU kernels do not take --dtype float32. Use float16 or bfloat16.")


def require_export_libraries() -> None:
    missing = [name for name in ("transformers", "onnx") if importlib.util.find_spec(name) is None]
    if missing or sys.version_info < (3, 11):
        raise EngineboxError(
            "Exporting needs enginebox installed under Python 3.11 or later, where it brings transformers and "
            "onnx. Run `enginebox export` there; the bundle can then be served here."
        )


def spelled_arch(asked: str) -> str:
    """sm89, from that or from 89, 8.9 or SM_89."""
    return "sm" + re.sub(r"^(sm)?_*|\.", "", asked.lower())
