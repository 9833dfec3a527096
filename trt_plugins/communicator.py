"""One rank's place in a NCCL communicator, through which the AllReduce plugin sums."""

from __future__ import annotations

import ctypes
import threading
from typing import TYPE_CHECKING

import numpy as np

from . import nccl
from .driver import Device
from .errors import GpuError

if TYPE_CHECKING:
    from numpy.typing import NDArray

# NCCL chooses its protocol by the size, so both a decode step's and a long prompt's are tried.
_CHECKED_COUNTS = (1 << 10, 1 << 22)
_PATTERN_LENGTH = 7
_CALL_SECONDS = 1
_ABORT_SECONDS = 10


class Communicator:
    """NCCL's calls wait for the other ranks with no time limit. So a thread of its own joins them, and later aborts.

    It is always aborted, never destroyed: that could wait for ranks that have gone.
    """

    def __init__(self, device: Device, rank: int, ranks: int, unique_id: bytes) -> None:
        self._device = device
        self._rank, self._ranks = rank, ranks
        self._handle = ctypes.c_void_p()
        self._error: GpuError | None = None
        self._is_settled = threading.Event()
        self._is_abandoned = threading.Event()
        self._in_call = threading.Lock()
        self._thread = threading.Thread(target=self._live, args=[unique_id], name="nccl", daemon=True)
        self._thread.start()
        # Aborting ends only once the CUDA graphs that use the communicator are gone, and they are made later.
        device.on_close(self._await_abort)

    def wait_until_joined(self) -> None:
        self._is_settled.wait()
        if self._error:
            raise self._error

    def all_reduce(self, source: int, to: int, count: int, is_bfloat16: bool, stream: int) -> None:
        data_type = nccl.BFLOAT16 if is_bfloat16 else nccl.FLOAT16
        with self._in_call:
            if self._is_abandoned.is_set():
                raise GpuError("The other ranks have gone.")
            nccl.call("ncclAllReduce", source, to, count, data_type, nccl.SUM, self._handle, stream)

    def check(self) -> None:
        """Sums known values, which all ranks must do together. A broken path between GPUs can fail silently."""
        device = self._device
        for count in _CHECKED_COUNTS:
            pattern = np.arange(1, _PATTERN_LENGTH + 1, dtype=np.float16)
            with device.temporarily():
                host = np.frombuffer(device.allocate_pinned(2 * count), np.float16)
                host[:] = _repeated(pattern * (self._rank + 1), count)
                source, to = device.allocate(host.nbytes), device.allocate(host.nbytes)
                device.upload(source, host.ctypes.data, host.nbytes)
                self.all_reduce(source, to, count, is_bfloat16=False, stream=device.stream)
                device.download(host.ctypes.data, to, host.nbytes)
                device.synchronize()
                expected = _repeated(pattern * sum(range(self._ranks + 1)), count)
                wrong = np.count_nonzero(host.view(np.uint16) != expected.view(np.uint16))
            if wrong:
                raise GpuError(f"An all-reduce of known values gave {wrong} wrong sums out of {count}.")

    def abandon(self) -> None:
        """From any thread. Kernels and calls that wait for the other ranks give up, and leave junk."""
        self._is_abandoned.set()
        self._is_settled.set()

    def _live(self, unique_id: bytes) -> None:
        try:
            self._device.make_current()  # which tells NCCL the GPU
            meeting = nccl.UniqueId.from_buffer_copy(unique_id)
            nccl.call("ncclCommInitRank", ctypes.byref(self._handle), self._ranks, meeting, self._rank)
        except GpuError as error:
            self._error = error
            return
        finally:
            self._is_settled.set()

        self._is_abandoned.wait()
        # A call that is under way may finish first. If it does not, it is stuck, and the abort is what frees it.
        if self._in_call.acquire(timeout=_CALL_SECONDS):
            self._in_call.release()
        nccl.library().ncclCommAbort(self._handle)

    def _await_abort(self) -> None:
        self.abandon()
        if self._handle:
            self._thread.join(_ABORT_SECONDS)


def _repeated(pattern: NDArray[np.float16], count: int) -> NDArray[np.float16]:
    return np.tile(pattern, -(-count // len(pattern)))[:count]
