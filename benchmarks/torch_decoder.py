"""A Llama with random weights that takes a TensorRT engine's place under our backend. gpu_model.py times it.

torch does the matrix products. What TensorRT would fuse around them is done by two small kernels, and attention
is ours. Nothing is allocated during a step, so the backend captures it with its own CUDA graphs.
"""

import ctypes
import math
import time
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
import triton
import triton.language as tl

from enginebox.trt_plugins.assembler import Tiling, compile_fitting
from enginebox.trt_plugins.cubins import Kernel
from enginebox.trt_plugins.paged_attention import Batch

from support.kernels import Case

_GATE_CHUNK = 1024


@dataclass(frozen=True)
class Shapes:
    attention: Case
    layers: int
    hidden: int
    intermediate: int
    vocabulary: int


@triton.jit
def rms_norm(source, gains, output, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(source + at).to(tl.float32)
    scaled = values * tl.rsqrt(tl.sum(values * values, 0) / WIDTH + 1e-5)
    tl.store(output + at, (scaled * tl.load(gains + tl.arange(0, WIDTH)).to(tl.float32)).to(tl.bfloat16))


@triton.jit
def gate(source, output, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    gates = source + tl.program_id(0) * 2 * WIDTH + columns
    values = tl.load(gates, mask=columns < WIDTH).to(tl.float32)
    gated = values * tl.sigmoid(values) * tl.load(gates + WIDTH, mask=columns < WIDTH).to(tl.float32)
    tl.store(output + tl.program_id(0) * WIDTH + columns, gated.to(tl.bfloat16), mask=columns < WIDTH)


class TorchOnGpu:
    """Lets torch work on our memory and our stream."""

    def __init__(self, device):
        self._stream = torch.cuda.ExternalStream(device.stream)

    def bytes_at(self, address, size):
        interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")

    def enqueue(self, work):
        with torch.cuda.stream(self._stream):
            work()

    def mark(self):
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))

    def seconds_between(self, first, second):
        return first.elapsed_time(second) / 1000


class TorchOnDoubles:
    """The same for a dry run, where the device's memory is the host's."""

    def __init__(self, device):
        self._stream = ctypes.c_void_p(device.stream)
        self._callbacks = []

    def bytes_at(self, address, size):
        return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)

    def enqueue(self, work):
        self._callbacks.append(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: work()))
        assert not ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(self._stream, self._callbacks[-1], None)

    def mark(self):
        moment = []
        self.enqueue(lambda: moment.append(time.perf_counter()))
        return moment

    def seconds_between(self, first, second):
        return second[0] - first[0]


class TorchDecoder:
    """Has the methods of the backend's `LoadedPlan`."""

    def __init__(self, device, bridge, gpu_arch, shapes, capacity, addresses):
        self._device, self._bridge, self._shapes, self._addresses = device, bridge, shapes, addresses
        self._contexts = []
        self._rms_norm = self._kernel(rms_norm, gpu_arch, WIDTH=shapes.hidden)
        self._gate = self._kernel(gate, gpu_arch, WIDTH=shapes.intermediate, CHUNK=_GATE_CHUNK)

        case, hidden, tokens = shapes.attention, shapes.hidden, capacity.max_num_batched_tokens
        widths = {
            "state": hidden,
            "normed": hidden,
            "qkv": (case.heads + 2 * case.kv_heads) * case.head_dim,
            "mixed": case.heads * case.head_dim,
            "gates": 2 * shapes.intermediate,
            "gated": shapes.intermediate,
        }
        self._buffers = {name: self._tensor((tokens, width)) for name, width in widths.items()}
        self._buffers["angles"] = self._tensor((tokens, case.rotary_dim // 2), torch.float32)
        for name in ("token_ids", "positions"):
            self._buffers[name] = self._tensor((tokens,), torch.int32, addresses[name])
        rows = capacity.max_num_seqs
        self._row_buffers = {
            "wanted": self._tensor((rows,), torch.int32, addresses["logit_rows"]),
            "last": self._tensor((rows, hidden)),
            "narrow_logits": self._tensor((rows, shapes.vocabulary)),
            "logits": self._tensor((rows, shapes.vocabulary), torch.float32, addresses["logits"]),
        }

        self._embedding, self._head = (self._weight(shapes.vocabulary, hidden) for _ in range(2))
        sizes = [(widths["qkv"], hidden), (hidden, widths["mixed"]), (widths["gates"], hidden)]
        sizes.append((hidden, widths["gated"]))
        self._layers = [[self._weight(*size) for size in sizes] for _ in range(shapes.layers)]
        self._gains = self._tensor((hidden,))
        self._frequencies = self._tensor((case.rotary_dim // 2,), torch.float32)
        bridge.enqueue(partial(self._gains.fill_, 1))
        bridge.enqueue(partial(self._frequencies.copy_, 5e5 ** -torch.linspace(0, 1, case.rotary_dim // 2)))
        self.bytes_read_by_a_step = self._head.nbytes + sum(
            each.nbytes for row in self._layers for each in row
        )

    def add_context(self, profile, is_captured=False):
        self._contexts.append(None)
        return len(self._contexts) - 1

    def set_shapes(self, context, shapes):
        self._contexts[context] = shapes

    def capture(self, context, attention):
        return self._device.capture(lambda: self.enqueue(context, attention))

    def save_jit_cache(self):
        """There is none."""

    def enqueue(self, context, attention):
        shapes, run = self._contexts[context], self._bridge.enqueue
        (tokens,), (rows,) = shapes["token_ids"], shapes["logit_rows"]
        step = SimpleNamespace(**{name: buffer[:tokens] for name, buffer in self._buffers.items()})
        end = SimpleNamespace(**{name: buffer[:rows] for name, buffer in self._row_buffers.items()})
        batch = Batch(
            **{
                name: self._addresses[name]
                for name in ("slots", "query_starts", "context_lens", "block_tables")
            },
            qkv=step.qkv.data_ptr(),
            position_terms=step.angles.data_ptr(),
            output=step.mixed.data_ptr(),
            tokens=tokens,
            sequences=shapes["block_tables"][0],
            table_width=shapes["block_tables"][1],
        )

        run(partial(torch.index_select, self._embedding, 0, step.token_ids, out=step.state))
        run(partial(torch.outer, step.positions, self._frequencies, out=step.angles))
        for index, (to_qkv, from_mixed, to_gates, from_gated) in enumerate(self._layers):
            self._normalise(step.state, step.normed)
            run(partial(torch.mm, step.normed, to_qkv.T, out=step.qkv))
            if attention:
                attention.enqueue(self._shapes.attention.layer(index), batch, self._device.stream)
            run(partial(step.state.addmm_, step.mixed, from_mixed.T))
            self._normalise(step.state, step.normed)
            run(partial(torch.mm, step.normed, to_gates.T, out=step.gates))
            grid = tokens, triton.cdiv(self._shapes.intermediate, _GATE_CHUNK), 1
            arguments = {"source": step.gates.data_ptr(), "output": step.gated.data_ptr()}
            self._gate.launch(grid, self._device.stream, arguments)
            run(partial(step.state.addmm_, step.gated, from_gated.T))
        run(partial(torch.index_select, step.state, 0, end.wanted, out=end.last))
        self._normalise(end.last, end.last)
        run(partial(torch.mm, end.last, self._head.T, out=end.narrow_logits))
        run(partial(end.logits.copy_, end.narrow_logits))

    def _normalise(self, source, output):
        arguments = {
            "source": source.data_ptr(),
            "gains": self._gains.data_ptr(),
            "output": output.data_ptr(),
        }
        self._rms_norm.launch((len(source), 1, 1), self._device.stream, arguments)

    def _kernel(self, function, gpu_arch, **constants):
        types = dict.fromkeys(("source", "gains", "output"), "*bf16")
        compiled = compile_fitting(function, types, constants, [Tiling({}, warps=4)], gpu_arch)
        return Kernel(self._device, compiled.record, compiled.cubin)

    def _tensor(self, shape, dtype=torch.bfloat16, address=None):
        size = math.prod(shape) * dtype.itemsize
        return self._bridge.bytes_at(address or self._device.allocate(size), size).view(dtype).view(shape)

    def _weight(self, rows, columns):
        weight = self._tensor((rows, columns))
        self._bridge.enqueue(partial(weight.normal_, std=columns**-0.5))
        return weight
