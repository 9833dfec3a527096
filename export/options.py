"""The choices that shape a bundle."""

# Python 3.8 imports this module and evaluates the settings' annotations, so they cannot use `X | None`.
# ruff: noqa: UP006, UP035, UP045

from __future__ import annotations

import importlib.util
import re
import sys
from dataclasses import dataclass
from typing import Any, Dict, Optional

from ..runtime.bundle.manifest import LoraRoom
from ..runtime.errors import EngineboxError
from ..runtime.options import check_lora_limits, check_tensor_parallel_size, flag, setting

TARGETS = ("cpu", "tensorrt", "tensorrt-rtx")
DTYPES = ("auto", "float32", "float16", "bfloat16")
QUANTIZATIONS = ("int8", "int4", "fp8")
RUNNERS = ("auto", "generate", "pooling")

MODEL_COMMANDS = ("export", "serve", "inspect")
"""The commands that take a checkpoint, and so need to know how it is to be exported."""


@dataclass(frozen=True)
class ExportSettings:
    """The flags that change what a bundle holds. Each is also a keyword argument of `export`."""

    target: Optional[str] = setting(
        None, "default: TensorRT where there is a GPU, else cpu", MODEL_COMMANDS, choices=TARGETS
    )
    gpu_arch: Optional[str] = setting(None, "such as sm89 (default: the GPU at hand)", MODEL_COMMANDS)
    dtype: str = setting(
        "auto",
        "the weights' type; auto keeps the checkpoint's",
        MODEL_COMMANDS,
        choices=DTYPES,
        aliases={"half": "float16", "float": "float32"},
    )
    quantize: Optional[str] = setting(
        None, "round a plain checkpoint's weights", MODEL_COMMANDS, choices=QUANTIZATIONS
    )
    hf_overrides: Optional[Dict[str, Any]] = setting(
        None, "values that replace those of the checkpoint's config.json", MODEL_COMMANDS
    )
    runner: str = setting(
        "auto", "make a decoder generate or embed, whatever its files say", MODEL_COMMANDS, choices=RUNNERS
    )
    language_model_only: bool = setting(False, "leave out the vision tower", MODEL_COMMANDS)
    tensor_parallel_size: Optional[int] = setting(
        None,
        "GPUs, or CPU processes, to divide the model among (default: 1, or a bundle's own)",
        MODEL_COMMANDS,
    )
    enable_lora: bool = setting(False, "make room for LoRA adapters", MODEL_COMMANDS)
    max_loras: Optional[int] = setting(
        None, "different adapters in one batch (default: 1, or a bundle's own)", MODEL_COMMANDS
    )
    max_lora_rank: Optional[int] = setting(
        None, "the highest rank that an adapter may have (default: 16, or a bundle's own)", MODEL_COMMANDS
    )


@dataclass(frozen=True)
class ExportOptions(ExportSettings):
    """The export's settings, checked."""

    target: str = "cpu"
    """Never None here: a command has looked for a GPU by now, and Python callers get the CPU."""
    tensor_parallel_size: int = 1

    def __post_init__(self) -> None:
        for name, allowed in (("target", TARGETS), ("dtype", DTYPES), ("runner", RUNNERS)):
            if getattr(self, name) not in allowed:
                raise EngineboxError(
                    f"{flag(name)} must be one of {', '.join(allowed)}, not {getattr(self, name)}."
                )
        check_tensor_parallel_size(self.tensor_parallel_size)
        check_lora_limits(self)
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

    @property
    def lora(self) -> LoraRoom | None:
        default = LoraRoom()
        room = LoraRoom(self.max_loras or default.max_loras, self.max_lora_rank or default.max_rank)
        return room if self.enable_lora else None


def require_export_libraries() -> None:
    missing = [name for name in ("transformers", "onnx") if importlib.util.find_spec(name) is None]
    if missing or sys.version_info < (3, 11):
        raise EngineboxError(
            "Exporting needs enginebox installed under Python 3.11 or later, where it brings transformers and "
            "onnx. Run `enginebox export` there; the bundle can then be served here."
        )


def spelled_arch(asked: str) -> str:
    """Spells a GPU architecture our way: 89, 8.9 and SM_89 all become sm89."""
    return "sm" + re.sub(r"^(sm)?_*|\.", "", asked.lower())
