"""A CUDA driver with one stream's worth of ordering, stricter than the real one where it can be.

Work runs only when the stream is waited for, so a buffer that is reused or read too early gives wrong results.
It can show several cards, of which a process may use one.
"""

import collections
import contextlib
import ctypes
import itertools
import threading
import traceback
from ctypes import c_char_p, c_int, c_ubyte, c_uint
from dataclasses import dataclass

from . import cubin_sources
from .memory import Memory

INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_IMAGE, INVALID_CONTEXT = 1, 2, 3, 200, 201
NO_BINARY_FOR_GPU, INVALID_HANDLE, ILLEGAL_STATE, NOT_FOUND, ILLEGAL_ADDRESS = 209, 400, 401, 500, 700
NO_DEVICE, INVALID_DEVICE, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 100, 101, 900, 901

# From the CUDA programming guide's table of compute capabilities. Not the product's table, which this checks.
SHARED_KIB = {"sm75": 64, "sm80": 163, "sm86": 99, "sm89": 99, "sm90": 227, "sm100": 227, "sm120": 99}
_SHARED_WITHOUT_ASKING = 48 << 10
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MULTIPROCESSOR_COUNT, _MAJOR, _MINOR = 16, 75, 76
_MAX_DYNAMIC_SHARED = 8
_HOST, _DEVICE = 1, 2
_CONTEXT = 0xC0
_LEAN_GRAPHS_CUDA, _OLD_LAUNCH_BYTES = 12040, 64 << 10
_NEED_NO_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxSetCurrent")
_NOT_DURING_CAPTURE = (
    "cuMemAlloc",
    "cuMemFree",
    "cuMemHostAlloc",
    "cuModule",
    "cuStreamSynchronize",
    "cuEvent",
)


class Refusal(Exception):
    def __init__(self, status):
        self.status = status


def _require(condition, status=INVALID_VALUE):
    if not condition:
        raise Refusal(status)


def _put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


class _Side(ctypes.Structure):
    """One end of a CUDA_MEMCPY2D."""

    _fields_ = tuple(
        (name, ctypes.c_uint64) for name in ("x", "y", "kind", "host", "device", "array", "pitch")
    )


class _Copy2D(ctypes.Structure):
    _fields_ = (("source", _Side), ("to", _Side), ("width", ctypes.c_uint64), ("height", ctypes.c_uint64))


@dataclass
class _Function:
    source: cubin_sources.Source
    shared_limit: int = _SHARED_WITHOUT_ASKING


class Driver:
    def __init__(
        self,
        arch="sm89",
        memory_bytes=1 << 30,
        cuda_version=13000,
        multiprocessors=2,
        has_card=True,
        names=("Test double",),
        nccl_fault=None,
    ):
        self.names = names
        """One for each card."""
        self.ordinal = None
        """Of the card in use."""
        self.nccl_fault = nccl_fault
        self.lock = threading.RLock()
        self.has_card = has_card
        self.arch = arch
        self.memory_bytes = memory_bytes
        self.cuda_version = cuda_version
        self.multiprocessors = multiprocessors
        self.device_memory = Memory()
        self.pinned_memory = Memory()
        self.handles = {}
        self.calls = collections.Counter()
        self.launched = collections.Counter()
        self.failing = {}
        """A function's name, and the status with which its next call fails."""
        self.fault = None
        """Why a kernel crashed. As on a GPU, nothing works afterwards."""
        self._numbers = itertools.count(0x1000, 0x10)
        self._thread = threading.local()
        self._initialised = False
        self._retained = 0
        self._queue = collections.deque()
        self._is_draining = False
        self._captured = None
        self._capture_is_spoilt = False

    @property
    def is_capturing(self):
        return self._captured is not None

    @property
    def held(self):
        """How many things were made and not given back."""
        return len(self.device_memory) + len(self.pinned_memory) + len(self.handles) + self._retained

    @property
    def queued(self):
        """How much work waits on the stream. With none, a GPU would be idle."""
        return len(self._queue)

    @property
    def free_bytes(self):
        """Older drivers keep device memory for each launch in a graph."""
        launches = len(self.work_in_graphs())
        in_graphs = launches * _OLD_LAUNCH_BYTES if self.cuda_version < _LEAN_GRAPHS_CUDA else 0
        return self.memory_bytes - self.device_memory.used - in_graphs

    @property
    def has_context(self):
        return getattr(self._thread, "context", None) == _CONTEXT and self._retained

    def work_in_graphs(self):
        graphs = [work for (kind, _), work in self.handles.copy().items() if kind == "executable"]
        return list(itertools.chain(*graphs))

    def work_until(self, is_done):
        """As a GPU would while nothing in this process waits for it."""
        self._thread.context = _CONTEXT
        with self.lock, contextlib.suppress(Refusal):
            self._drain(until=is_done)

    def admit(self, name):
        self.calls[name] += 1
        if name in self.failing:
            raise Refusal(self.failing.pop(name))
        _require(self._initialised or name in ("cuInit", "cuDriverGetVersion"), NOT_INITIALIZED)
        if not name.startswith(_NEED_NO_CONTEXT):
            _require(self.has_context, INVALID_CONTEXT)
            _require(self.fault is None, ILLEGAL_ADDRESS)
        if self.is_capturing and name.startswith(_NOT_DURING_CAPTURE):
            self._capture_is_spoilt = True
            raise Refusal(CAPTURE_UNSUPPORTED)

    def cuInit(self, flags: c_uint):
        _require(self.has_card, NO_DEVICE)
        self._initialised = True

    def cuDriverGetVersion(self, out):
        _put(out, self.cuda_version, c_int)

    def cuDeviceGetCount(self, out):
        _put(out, len(self.names), c_int)

    def cuDeviceGet(self, out, ordinal: c_int):
        _require(0 <= ordinal < len(self.names), INVALID_DEVICE)
        _put(out, ordinal, c_int)

    def cuDeviceGetName(self, out, room: c_int, device: c_int):
        name = self.names[device].encode() + b"\0"
        ctypes.memmove(out, name, min(room, len(name)))

    def cuDeviceTotalMem(self, out, device: c_int):
        _put(out, self.memory_bytes)

    def cuDeviceGetAttribute(self, out, attribute: c_int, device: c_int):
        major, minor = divmod(int(self.arch[2:]), 10)
        values = {_MULTIPROCESSOR_COUNT: self.multiprocessors, _MAJOR: major, _MINOR: minor}
        _put(out, values[attribute], c_int)

    def cuDevicePrimaryCtxRetain(self, out, device: c_int):
        _require(not self._retained or device == self.ordinal, INVALID_DEVICE)
        self.ordinal = device
        self._retained += 1
        _put(out, _CONTEXT)

    def cuDevicePrimaryCtxRelease(self, device: c_int):
        _require(self._retained, INVALID_CONTEXT)
        self._retained -= 1

    def cuCtxSetCurrent(self, context):
        self._thread.context = context

    def cuMemGetInfo(self, free, total):
        _put(free, self.free_bytes)
        _put(total, self.memory_bytes)

    def cuMemAlloc(self, out, size):
        _require(size > 0)
        _require(size <= self.free_bytes, OUT_OF_MEMORY)
        _put(out, self.device_memory.allocate(size))

    def cuMemFree(self, address):
        self._drain()
        _require(self.device_memory.free(address))

    def cuMemHostAlloc(self, out, size, flags: c_uint):
        _require(size > 0)
        _put(out, self.pinned_memory.allocate(size))

    def cuMemFreeHost(self, address):
        # The collector can free an earlier test's context at any time, even in the middle of a kernel.
        _require(self.pinned_memory.holds(address, 1))
        self._drain()
        _require(self.pinned_memory.free(address))

    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        _require(self.device_memory.holds(to, size) and self.pinned_memory.holds(source, size))
        self.submit(stream, lambda: ctypes.memmove(to, source, size))

    def cuMemcpyDtoHAsync(self, to, source, size, stream):
        _require(self.pinned_memory.holds(to, size) and self.device_memory.holds(source, size))
        self.submit(stream, lambda: ctypes.memmove(to, source, size))

    def cuMemcpy2DAsync(self, description, stream):
        copy = _Copy2D.from_address(description)
        source, to = copy.source, copy.to
        _require((source.kind & 0xFF, to.kind & 0xFF) == (_HOST, _DEVICE))
        _require(not any((source.x, source.y, to.x, to.y)) and copy.width <= min(source.pitch, to.pitch))
        for row in range(copy.height):
            self.cuMemcpyHtoDAsync(
                to.device + row * to.pitch, source.host + row * source.pitch, copy.width, stream
            )

    def cuMemsetD8Async(self, to, value: c_ubyte, size, stream):
        _require(self.device_memory.holds(to, size))
        self.submit(stream, lambda: ctypes.memset(to, value, size))

    def cuStreamCreate(self, out, flags: c_uint):
        _put(out, self._new("stream", None))

    def cuStreamDestroy(self, stream):
        self._destroy("stream", stream)

    def cuStreamSynchronize(self, stream):
        self._find("stream", stream)
        self._drain()

    def cuEventCreate(self, out, flags: c_uint):
        _put(out, self._new("event", []))

    def cuEventDestroy(self, event):
        self._destroy("event", event)

    def cuEventRecord(self, event, stream):
        waited_for = self._find("event", event)
        waited_for[:] = [mark := object()]
        self.submit(stream, lambda: mark in waited_for and waited_for.clear())

    def cuEventSynchronize(self, event):
        waited_for = self._find("event", event)
        self._drain(until=lambda: not waited_for)

    def cuLaunchHostFunc(self, stream, function, data):
        self.submit(stream, lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(data))

    def cuModuleLoadData(self, out, image):
        source = cubin_sources.source_of(image)
        _require(source is not None, INVALID_IMAGE)
        _require(source.arch == self.arch, NO_BINARY_FOR_GPU)
        _put(out, self._new("module", _Function(source)))

    def cuModuleUnload(self, module):
        self._destroy("module", module)

    def cuModuleGetFunction(self, out, module, symbol: c_char_p):
        _require(self._find("module", module).source.symbol == symbol.decode(), NOT_FOUND)
        _put(out, module + 1)

    def cuFuncSetAttribute(self, function, attribute: c_int, value: c_int):
        _require(attribute == _MAX_DYNAMIC_SHARED and value <= SHARED_KIB[self.arch] << 10)
        self._find("module", function - 1).shared_limit = value

    def cuLaunchKernel(
        self,
        function,
        grid_x: c_uint,
        grid_y: c_uint,
        grid_z: c_uint,
        block_x: c_uint,
        block_y: c_uint,
        block_z: c_uint,
        shared_bytes: c_uint,
        stream,
        parameters,
        extra,
    ):
        loaded = self._find("module", function - 1)
        source, grid = loaded.source, (grid_x, grid_y, grid_z)
        _require(all(1 <= size <= most for size, most in zip(grid, _MAX_GRID, strict=True)) and not extra)
        _require((block_x, block_y, block_z) == (source.threads, 1, 1))
        _require(source.shared_bytes <= shared_bytes <= loaded.shared_limit)
        # As the real driver does: now, and by the sizes that the compiled code declares.
        cells = (ctypes.c_uint64 * len(source.parameter_bytes)).from_address(parameters)
        arguments = list(map(ctypes.string_at, cells, source.parameter_bytes))

        def run():
            from .interpreter import interpret

            self.launched[source.symbol] += 1
            interpret(source, grid, arguments, self.device_memory)

        self.submit(stream, run)

    def cuStreamBeginCapture(self, stream, mode: c_int):
        self._find("stream", stream)
        _require(not self.is_capturing, ILLEGAL_STATE)
        self._captured, self._capture_is_spoilt = [], False

    def cuStreamIsCapturing(self, stream, out):
        _put(out, self.is_capturing, c_int)

    def cuStreamEndCapture(self, stream, out):
        _require(self.is_capturing, ILLEGAL_STATE)
        work, self._captured = self._captured, None
        _require(not self._capture_is_spoilt, CAPTURE_INVALIDATED)
        _put(out, self._new("graph", work))

    def cuGraphDestroy(self, graph):
        self._destroy("graph", graph)

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        _put(out, self._new("executable", self._find("graph", graph)))

    def cuGraphExecDestroy(self, executable):
        self._destroy("executable", executable)

    def cuGraphUpload(self, executable, stream):
        self._find("executable", executable)
        self._find("stream", stream)

    def cuGraphLaunch(self, executable, stream):
        for work in self._find("executable", executable):
            self.submit(stream, work)

    def submit(self, stream, work):
        self._find("stream", stream)
        (self._captured if self.is_capturing else self._queue).append(work)

    def _drain(self, until=lambda: False):
        if self._is_draining:
            return
        self._is_draining = True
        try:
            while self._queue and not until():
                self._queue.popleft()()
        except Exception as error:
            traceback.print_exc()
            self.fault = error
            raise Refusal(ILLEGAL_ADDRESS) from None
        finally:
            self._is_draining = False

    def _new(self, kind, content):
        handle = next(self._numbers)
        self.handles[kind, handle] = content
        return handle

    def _find(self, kind, handle):
        _require((kind, handle) in self.handles, INVALID_HANDLE)
        return self.handles[kind, handle]

    def _destroy(self, kind, handle):
        self._find(kind, handle)
        del self.handles[kind, handle]
