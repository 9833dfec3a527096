"""Which CUDA the installed TensorRT is for, whether the driver runs it, and which extra would suit."""

from __future__ import annotations

import sys
from importlib import metadata

from . import probe
from .errors import GpuError

_TARGETS = ("tensorrt", "tensorrt-rtx")
_CUDA_MAJORS = (12, 13)
_WHEEL_SUFFIXES = ("", "-libs", "-bindings")
# NVIDIA asks for CUDA 12.9, and names no older driver. Mainline's docs do name 535.
_RTX_CONFIRMED_CUDA = 12090


def installed_wheels(target: str) -> dict[int, list[str]]:
    """A TensorRT's wheels by CUDA major version, from the first folder on the import path that has any."""
    for folder in sys.path:
        found: dict[int, list[str]] = {}
        for major in _CUDA_MAJORS:
            for suffix in _WHEEL_SUFFIXES:
                name = f"{target}-cu{major}{suffix}"
                # Python 3.8 finds a wheel only by its folder's spelling.
                if list(metadata.distributions(name=name.replace("-", "_"), path=[folder])):
                    found.setdefault(major, []).append(name)
        if found:
            return found
    return {}


def cuda_major(target: str) -> int:
    """The CUDA that this target's engines and cubins are for."""
    wheels = installed_wheels(target)
    if len(wheels) > 1:
        raise GpuError(
            f"The {target} wheels for CUDA 12 and for CUDA 13 are both installed, and they overwrite each "
            f"other's files. {install_hint(target)}"
        )
    # A TensorRT from NVIDIA's archives or containers does not have its CUDA in its name.
    return next(iter(wheels), None) or _cuda_bindings_major() or max(_CUDA_MAJORS)


def check_driver_runs(target: str, gpu: probe.GpuInfo) -> None:
    for package, major in (("TensorRT", cuda_major(target)), ("cuda-bindings", _cuda_bindings_major())):
        if major and major > gpu.cuda_major:
            raise GpuError(
                f"The NVIDIA driver runs CUDA {gpu.cuda}, but the installed {package} is for CUDA 13, which "
                f"needs driver 580 or later. {install_hint(target)}"
            )


def is_confirmed(target: str, gpu: probe.GpuInfo) -> bool:
    """Whether NVIDIA's docs say that this TensorRT runs on the driver."""
    return target == "tensorrt" or gpu.cuda_version >= _RTX_CONFIRMED_CUDA


def extra_for(target: str, gpu: probe.GpuInfo | None) -> str:
    return f"{target}-cu12" if _suitable_major(gpu) == 12 else target


def install_hint(target: str) -> str:
    """The way out of any fault in the installation, for this machine's driver."""
    gpu = probe.gpu_at_hand()
    suitable = target if gpu is None or is_confirmed(target, gpu) else "tensorrt"
    extra = extra_for(suitable, gpu)
    commands = f"`pip install '.[{extra}]'`"
    wheels = installed_wheels(suitable)
    if set(wheels) - {_suitable_major(gpu)}:
        # All of them: taking one set away also takes the other's files.
        names = [name for group in wheels.values() for name in group]
        commands = f"`pip uninstall {' '.join(names)}`, then {commands}"
    switch = "" if suitable == target else f" and pass --target {suitable}"
    return (
        f"Install the {extra} extra{switch}, or use --target cpu. In enginebox's folder, run {commands}; "
        f"for an image, build with TENSORRT_EXTRA={extra}."
    )


def _suitable_major(gpu: probe.GpuInfo | None) -> int:
    """CUDA 12 also runs on newer drivers, so who has chosen it keeps it."""
    installed = {major for target in _TARGETS for major in installed_wheels(target)}
    return 12 if installed == {12} or (gpu and gpu.cuda_major < 13) else 13


def _cuda_bindings_major() -> int | None:
    try:
        return int(metadata.version("cuda_bindings").split(".")[0])
    except metadata.PackageNotFoundError:
        return None
