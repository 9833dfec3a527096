"""Asks the driver what GPU there is. It needs no Python package, so it works before any extra is installed."""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass

from .errors import GpuError
from .interface import SHARED_MEMORY_BYTES

_NEEDED_CUDA = 12020  # driver 535's
_NO_DEVICE_ERRORS = (34, 100)  # a stub library, or a driver without a card
_MAJOR_VERSION, _MINOR_VERSION = 75, 76


@dataclass(frozen=True)
class GpuInfo:
    name: str
    arch: str
    memory_bytes: int
    cuda_version: int
    """The newest CUDA that the driver runs, as 1000 * major + 10 * minor."""

    @property
    def cuda(self) -> str:
        return f"{self.cuda_version // 1000}.{self.cuda_version % 1000 // 10}"

    @property
    def cuda_major(self) -> int:
        return self.cuda_version // 1000


def find_gpu(ordinal: int = 0) -> GpuInfo | None:
    """One of the visible GPUs, which CUDA_VISIBLE_DEVICES chooses and orders."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    status = driver.cuInit(0)
    if status in _NO_DEVICE_ERRORS:
        return None

    device, major, minor, version = (ctypes.c_int() for _ in range(4))
    memory = ctypes.c_size_t()
    name = ctypes.create_string_buffer(256)
    status = (
        status
        or driver.cuDriverGetVersion(ctypes.byref(version))
        or driver.cuDeviceGet(ctypes.byref(device), ordinal)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR_VERSION, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR_VERSION, device)
    )
    if status:
        raise GpuError(
            f"The NVIDIA driver is installed but does not work (CUDA error {status}). "
            "Check `nvidia-smi`, or use --target cpu."
        )
    return GpuInfo(name.value.decode(), f"sm{major.value}{minor.value}", memory.value, version.value)


def gpu_at_hand() -> GpuInfo | None:
    """For advice and forecasts, to which a broken driver is the same as none."""
    try:
        return find_gpu()
    except GpuError:
        return None


def require_gpu(purpose: str, way_out: str) -> GpuInfo:
    gpu = find_gpu()
    if gpu is None:
        raise GpuError(f"{purpose} needs an NVIDIA GPU, and none was found. {way_out}")
    check_usable(gpu)
    return gpu


def count_gpus() -> int:
    count = ctypes.c_int()
    if find_gpu():
        ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count))
    return count.value


def require_gpus(ranks: int) -> list[int]:
    """The ordinal of each rank's GPU."""
    count = count_gpus()
    may_share = count > 0 and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
    if count < ranks and not may_share:
        raise GpuError(
            f"--tensor-parallel-size {ranks} needs {ranks} GPUs, and this process sees {count}. "
            "Check CUDA_VISIBLE_DEVICES and the container's GPUs, or export with a smaller size."
        )
    gpus = list(filter(None, map(find_gpu, range(min(ranks, count)))))
    if len({(gpu.name, gpu.arch) for gpu in gpus}) > 1:
        listed = ", ".join(f"{ordinal}: {gpu.name} ({gpu.arch})" for ordinal, gpu in enumerate(gpus))
        raise GpuError(
            f"The ranks need GPUs of one model, but these are mixed. {listed}. "
            f"Choose {ranks} that are alike with CUDA_VISIBLE_DEVICES."
        )
    return [rank % count for rank in range(ranks)]


def check_usable(gpu: GpuInfo) -> None:
    if gpu.cuda_version < _NEEDED_CUDA:
        raise GpuError(
            f"The NVIDIA driver runs CUDA {gpu.cuda}, and TensorRT needs CUDA 12.2. "
            "Install driver 535 or later, or use --target cpu."
        )
    if gpu.arch not in SHARED_MEMORY_BYTES:
        raise GpuError(
            f"The GPU {gpu.name} is {gpu.arch}, and the kernels run on {', '.join(SHARED_MEMORY_BYTES)}. "
            "Use --target cpu."
        )
