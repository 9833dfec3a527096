"""NCCL for the driver's double. The ranks are processes, which post their terms as files in one folder.

An all-reduce is work on the stream. That runs only when something waits for it, and here another rank counts too.
As in NCCL, nothing times out, and aborting does not end while a CUDA graph holds an all-reduce.
"""

import ctypes
import inspect
import os
import pickle
import subprocess
import tempfile
import threading
import time
import traceback
from pathlib import Path

import numpy as np

from . import libcuda
from .cuda_driver import Refusal

SYSTEM_ERROR, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE = 2, 3, 4, 5
SUM, FLOAT16, BFLOAT16 = 0, 6, 9
_ID_BYTES = 128
_POLL_SECONDS = 0.01

_kind_of_error, _last_error = ctypes.create_string_buffer(32), ctypes.create_string_buffer(256)
_communicators = {}
_folder = _library = None


def load(folder):
    """Returns the folder for the import path, in which the library lies as in NVIDIA's wheel."""
    global _folder, _library
    _folder = Path(folder) / "nccl"
    file = _folder / "nvidia/nccl/lib/libnccl.so.2"
    if not file.exists():
        file.parent.mkdir(parents=True)
        subprocess.run(
            ["cc", "-shared", "-fPIC", Path(__file__).with_name("libnccl.c"), "-o", file], check=True
        )
    _library = ctypes.CDLL(str(file))
    ctypes.c_void_p.in_dll(_library, "double_call").value = ctypes.cast(_call, ctypes.c_void_p).value
    return str(_folder)


def _require(condition, status, message):
    if not condition:
        _last_error.value = message.encode()
        raise Refusal(status)


class _Communicator:
    def __init__(self, folder, ranks, rank):
        self._driver = driver = libcuda.plugged_in
        self._folder, self._ranks, self._rank = folder, ranks, rank
        self._rounds = 0
        self._is_aborted = False
        _require(driver.has_context, INVALID_USAGE, "The thread has no GPU")
        gpus = self._exchange(driver.ordinal)
        may_share = os.getenv("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
        _require(len(set(gpus)) == ranks or may_share, INVALID_USAGE, "Duplicate GPU detected")
        _require(driver.nccl_fault != "shm", SYSTEM_ERROR, "Error while creating shared memory segment")
        threading.Thread(target=self._keep_up, daemon=True).start()

    def all_reduce(self, source, to, count, data_type, stream):
        driver = self._driver
        is_held = all(driver.device_memory.holds(address, 2 * count) for address in (source, to))
        _require(is_held, INVALID_ARGUMENT, "The buffers are not on the device")
        kind = count, data_type, driver.is_capturing

        def run():
            posted = self._exchange((kind, ctypes.string_at(source, 2 * count)))
            if posted:
                assert {theirs for theirs, _ in posted} == {kind}, "the ranks are out of step"
                terms = [term for _, term in posted]
                total = _sum(terms[:1] if driver.nccl_fault == "wrong sums" else terms, data_type)
                ctypes.memmove(to, total, len(total))

        run.communicator = self
        with driver.lock:
            driver.submit(stream, run)

    def abort(self):
        self._is_aborted = True
        while any(getattr(work, "communicator", None) is self for work in self._driver.work_in_graphs()):
            time.sleep(_POLL_SECONDS)

    def _files(self):
        return [self._folder / f"{self._rounds}-{rank}" for rank in range(self._ranks)]

    def _exchange(self, value):
        """Every rank's value, or None if this one was aborted."""
        files = self._files()
        own = files[self._rank]
        if not (self._rounds and self._driver.nccl_fault == "hangs"):
            own.with_suffix(".partial").write_bytes(pickle.dumps(value))
            own.with_suffix(".partial").rename(own)
        while not all(file.exists() for file in files):
            if self._is_aborted:
                return None
            time.sleep(_POLL_SECONDS)
        (self._folder / f"{self._rounds - 1}-{self._rank}").unlink(missing_ok=True)
        self._rounds += 1
        return [pickle.loads(file.read_bytes()) for file in files]

    def _keep_up(self):
        while not self._is_aborted:
            time.sleep(_POLL_SECONDS)
            awaited = self._rounds
            if any(file.exists() for file in self._files()):
                self._driver.work_until(lambda awaited=awaited: self._rounds > awaited)


def _sum(terms, data_type):
    dtype = np.float16
    if data_type == BFLOAT16:
        from ml_dtypes import bfloat16 as dtype
    return sum(np.frombuffer(term, dtype).astype(np.float32) for term in terms).astype(dtype).tobytes()


class _Functions:
    def ncclGetUniqueId(out):
        name = Path(tempfile.mkdtemp(dir=_folder)).name
        # A real one has zeros in the middle too.
        ctypes.memmove(out, name.encode().rjust(_ID_BYTES, b"\0"), _ID_BYTES)

    def ncclCommInitRank(out, ranks, unique_id, rank):
        _require(0 <= rank < ranks, INVALID_ARGUMENT, "Invalid rank")
        made = _Communicator(
            _folder / ctypes.string_at(unique_id, _ID_BYTES).lstrip(b"\0").decode(), ranks, rank
        )
        _communicators[id(made)] = made
        ctypes.c_void_p.from_address(out).value = id(made)

    def ncclAllReduce(source, to, count, data_type, operation, handle, stream):
        _require(handle in _communicators, INVALID_ARGUMENT, "No such communicator")
        _require(operation == SUM and data_type in (FLOAT16, BFLOAT16), INVALID_ARGUMENT, "Not in the double")
        _communicators[handle].all_reduce(source, to, count, data_type, stream)

    def ncclCommAbort(handle):
        _communicators.pop(handle).abort()

    def ncclGetErrorString(status):
        _kind_of_error.value = b"error %d" % status
        return ctypes.addressof(_kind_of_error)

    def ncclGetLastError(handle):
        return ctypes.addressof(_last_error)


@ctypes.CFUNCTYPE(ctypes.c_ssize_t, ctypes.c_char_p, ctypes.POINTER(ctypes.c_size_t))
def _call(name, arguments):
    function = getattr(_Functions, name.decode())
    try:
        return function(*arguments[: len(inspect.signature(function).parameters)]) or 0
    except Refusal as refusal:
        return refusal.status
    except BaseException:  # ctypes would print it and report success
        traceback.print_exc()
        return INTERNAL_ERROR
