"""Loads libcuda.c as this process's CUDA driver. While no card is plugged in, it reports no device."""

import ctypes
import functools
import inspect
import os
import subprocess
import traceback
from pathlib import Path

from .cuda_driver import NO_DEVICE, Driver, Refusal

_UNKNOWN = 999
_NAME = "libcuda.so.1"

plugged_in = None
"""The Driver that takes the calls."""


def is_real_driver_loaded():
    try:
        return not hasattr(ctypes.CDLL(_NAME, os.RTLD_NOLOAD), "double_find")
    except OSError:
        return False


def is_loaded():
    return _library is not None


def load(folder):
    global _library
    file = Path(folder) / _NAME
    if not file.exists():
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{_NAME}", source, "-o", file], check=True)
    if _library is None:
        # Whoever asks for the library by name from now on gets this one.
        _library = ctypes.CDLL(str(file))
        ctypes.c_void_p.in_dll(_library, "double_find").value = _address_of(_find)


def _address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


@functools.cache
def _entry_point(name):
    """A method's annotations give the C types of its parameters. Those without one are 64 bits wide."""
    _, *parameters = inspect.signature(getattr(Driver, name)).parameters.values()
    types = [ctypes.c_uint64 if each.annotation is each.empty else each.annotation for each in parameters]

    def enter(*arguments):
        if plugged_in is None:
            return NO_DEVICE
        try:
            with plugged_in.lock:
                plugged_in.admit(name)
                getattr(plugged_in, name)(*arguments)
        except Refusal as refusal:
            return refusal.status
        except BaseException:  # ctypes would print it and report success
            traceback.print_exc()
            return _UNKNOWN
        return 0

    return ctypes.CFUNCTYPE(ctypes.c_int, *types)(enter)


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def _find(name):
    return _address_of(_entry_point(name.decode())) if hasattr(Driver, name.decode()) else None


_library = None
