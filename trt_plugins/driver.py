"""The CUDA driver calls that we make, each one checked. Addresses and handles are plain integers."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any, Callable, Iterator

from cuda.bindings import driver as cuda

from .errors import GpuError

# A kernel must ask before it may use more dynamic shared memory than this.
_DEFAULT_SHARED_BYTES = 48 << 10


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Raises on failure. Returns the call's one result, or a list of several."""
    status, *results = function(*arguments)
    if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise GpuError(
            f"The GPU is out of memory ({function.__name__}). Stop other programs that use it, or lower "
            "--gpu-memory-utilization, --max-num-seqs or --kv-cache-tokens."
        )
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise GpuError(f"{function.__name__} failed with {status.name}. `enginebox doctor` checks the setup.")
    return results[0] if len(results) == 1 else results


def zero(address: int, size: int, stream: int) -> None:
    call(cuda.cuMemsetD8Async, address, 0, size, stream)


def launch(
    function: int, grid: tuple[int, int, int], threads: int, shared_bytes: int, stream: int, parameters: int
) -> None:
    """`parameters` is the address of an array of pointers, one to each argument."""
    call(cuda.cuLaunchKernel, function, *grid, threads, 1, 1, shared_bytes, stream, parameters, 0)


class Device:
    """A GPU and one stream on it. `close` frees all that was made through it."""

    def __init__(self, ordinal: int = 0) -> None:
        call(cuda.cuInit, 0)
        self.ordinal = ordinal
        self._device = call(cuda.cuDeviceGet, ordinal)
        count = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        self.multiprocessors: int = call(cuda.cuDeviceGetAttribute, count, self._device)
        with contextlib.ExitStack() as self._cleanup:
            # TensorRT works in the primary context, so we must too.
            self._context = call(cuda.cuDevicePrimaryCtxRetain, self._device)
            self._cleanup.callback(call, cuda.cuDevicePrimaryCtxRelease, self._device)
            self.make_current()
            flags = int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self.stream = self._own(cuda.cuStreamDestroy, cuda.cuStreamCreate, flags)
            self._cleanup = self._cleanup.pop_all()

    def make_current(self) -> None:
        """Needed once on each thread that uses the device."""
        call(cuda.cuCtxSetCurrent, self._context)

    def free_and_total_bytes(self) -> tuple[int, int]:
        free, total = call(cuda.cuMemGetInfo)
        return free, total

    def allocate(self, size: int) -> int:
        return self._own(cuda.cuMemFree, cuda.cuMemAlloc, max(size, 1))

    def allocate_pinned(self, size: int) -> Any:
        """A buffer in host memory that copies can use without waiting. Not to be touched after `close`."""
        address = self._own(cuda.cuMemFreeHost, cuda.cuMemHostAlloc, size, 0)
        return (ctypes.c_uint8 * size).from_address(address)

    def upload(self, to: int, source: int, size: int) -> None:
        call(cuda.cuMemcpyHtoDAsync, to, source, size, self.stream)

    def upload_rows(self, to: int, pitch: int, source: int, row_bytes: int, rows: int) -> None:
        """Copy tightly packed rows to rows that lie `pitch` bytes apart."""
        copy = cuda.CUDA_MEMCPY2D()
        copy.srcMemoryType = cuda.CUmemorytype.CU_MEMORYTYPE_HOST
        copy.srcHost = source
        copy.srcPitch = row_bytes
        copy.dstMemoryType = cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.dstDevice = to
        copy.dstPitch = pitch
        copy.WidthInBytes = row_bytes
        copy.Height = rows
        call(cuda.cuMemcpy2DAsync, copy, self.stream)

    def download(self, to: int, source: int, size: int) -> None:
        call(cuda.cuMemcpyDtoHAsync, to, source, size, self.stream)

    def synchronize(self) -> None:
        call(cuda.cuStreamSynchronize, self.stream)

    def create_event(self) -> int:
        flags = int(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        return self._own(cuda.cuEventDestroy, cuda.cuEventCreate, flags)

    def record(self, event: int) -> None:
        call(cuda.cuEventRecord, event, self.stream)

    def wait(self, event: int) -> None:
        """For the work that came before the event was last recorded, and none after."""
        call(cuda.cuEventSynchronize, event)

    def is_sound(self) -> bool:
        """After a kernel's fault, such as a bad address, every call fails until the process ends."""
        try:
            self.synchronize()
        except GpuError:
            return False
        return True

    def load_function(self, cubin: bytes, symbol: str, shared_bytes: int) -> int:
        module = self._own(cuda.cuModuleUnload, cuda.cuModuleLoadData, cubin)
        function = int(call(cuda.cuModuleGetFunction, module, symbol.encode()))
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cuda.cuFuncSetAttribute, function, limit, shared_bytes)
        return function

    def capture(self, enqueue: Callable[[], None]) -> int:
        """Record what `enqueue` puts on the stream as a graph, without running it."""
        # Thread-local, because TensorRT-RTX compiles kernels on other threads meanwhile.
        call(
            cuda.cuStreamBeginCapture,
            self.stream,
            cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        )
        try:
            enqueue()
        except BaseException:
            # The stream must leave capture, but the first error is the one to report.
            with contextlib.suppress(GpuError):
                call(cuda.cuGraphDestroy, call(cuda.cuStreamEndCapture, self.stream))
            raise
        graph = call(cuda.cuStreamEndCapture, self.stream)
        try:
            executable = self._own(cuda.cuGraphExecDestroy, cuda.cuGraphInstantiate, graph, 0)
        finally:
            call(cuda.cuGraphDestroy, graph)
        call(cuda.cuGraphUpload, executable, self.stream)  # or its first replay would do that
        return executable

    def replay(self, graph: int) -> None:
        call(cuda.cuGraphLaunch, graph, self.stream)

    def on_close(self, release: Callable[[], None]) -> None:
        """Runs before anything made earlier is freed."""
        self._cleanup.callback(release)

    @contextlib.contextmanager
    def temporarily(self) -> Iterator[None]:
        """What is made inside is freed on leaving."""
        lasting, self._cleanup = self._cleanup, contextlib.ExitStack()
        try:
            yield
        finally:
            self.close()
            self._cleanup = lasting

    def close(self) -> None:
        # After a fault on the device every call fails, and that fault has been reported already.
        with contextlib.suppress(GpuError), self._cleanup:
            self.make_current()
            self.synchronize()

    def _own(self, destroy: Callable[..., Any], create: Callable[..., Any], *arguments: Any) -> int:
        handle = int(call(create, *arguments))
        self._cleanup.callback(call, destroy, handle)
        return handle
