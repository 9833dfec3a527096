"""Imports one of the two TensorRTs. They share an API."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

from .errors import GpuError
from .extras import install_hint

MODULES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}
RTX_ARCHITECTURES = ("sm80", "sm86", "sm89", "sm120", "sm121")


def installed_targets() -> list[str]:
    """Mainline first."""
    return [target for target, module in MODULES.items() if importlib.util.find_spec(module)]


def require(module: str, target: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise GpuError(
            f"The {target} target cannot import {module} ({error}). {install_hint(target)}"
        ) from None


def import_tensorrt(target: str) -> Any:
    trt = require(MODULES[target], target)
    if target == "tensorrt" and int(trt.__version__.split(".")[0]) < 11:
        raise GpuError(f"TensorRT {trt.__version__} is installed, and 11 is needed. {install_hint(target)}")
    return trt
