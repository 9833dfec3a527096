"""The NCCL calls that we make, each one checked. NVIDIA's wheel has the library, but no Python bindings."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from .errors import GpuError

_LIBRARY = "libnccl.so.2"
_IN_WHEEL = "nvidia/nccl/lib"

SUCCESS = 0
SUM = 0
FLOAT16, BFLOAT16 = 6, 9


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "ncclGetUniqueId": (c_int, [POINTER(UniqueId)]),
    "ncclCommInitRank": (c_int, [POINTER(c_void_p), c_int, UniqueId, c_int]),
    "ncclAllReduce": (c_int, [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p]),
    "ncclCommAbort": (c_int, [c_void_p]),
    "ncclGetErrorString": (c_char_p, [c_int]),
    "ncclGetLastError": (c_char_p, [c_void_p]),
}

_DEFAULT_SETTINGS = {
    # Every connection is made at the start, so its memory is measured and its faults show there.
    "NCCL_RUNTIME_CONNECT": "0",
    # Registering a graph's buffers would make ranks wait for each other in the middle of a capture.
    "NCCL_GRAPH_REGISTER": "0",
    # The ranks are on one machine, and NCCL's sockets have no authentication.
    "NCCL_SOCKET_IFNAME": "lo",
}


@functools.lru_cache(maxsize=None)
def library() -> ctypes.CDLL:
    """From NVIDIA's wheel, or else the system's."""
    for name, value in _DEFAULT_SETTINGS.items():
        os.environ.setdefault(name, value)
    in_wheels = (Path(folder, _IN_WHEEL, _LIBRARY) for folder in sys.path)
    try:
        loaded = ctypes.CDLL(str(next(filter(os.path.isfile, in_wheels), _LIBRARY)))
    except OSError as error:
        raise GpuError(
            f"Several GPUs need NCCL, which cannot be loaded ({error}). The tensorrt extras bring it. Or run "
            "`pip install nvidia-nccl-cu13`, or nvidia-nccl-cu12 beside a -cu12 extra."
        ) from None
    for name, (result, parameters) in SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, parameters
    return loaded


def call(name: str, *arguments: Any) -> None:
    nccl = library()
    status = getattr(nccl, name)(*arguments)
    if status != SUCCESS:
        kind, detail = nccl.ncclGetErrorString(status), nccl.ncclGetLastError(None) or b""
        said = b": ".join(filter(None, (kind, detail.strip().rstrip(b".")))).decode(errors="replace")
        raise GpuError(f"{name} failed with {said}.")


def new_unique_id() -> bytes:
    """Made by one rank. It lets the others find that rank."""
    unique_id = UniqueId()
    call("ncclGetUniqueId", ctypes.byref(unique_id))
    return bytes(unique_id)
