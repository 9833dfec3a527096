"""Runs the kernels as the plugin does, beside dense attention in float64.

benchmarks/gpu_check.py uses this too, on machines that have only NumPy, torch, Triton and cuda-bindings.
"""

import ctypes
import itertools
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from enginebox.trt_plugins.compiler import write_kernels
from enginebox.trt_plugins.cubins import Cubins
from enginebox.trt_plugins.interface import KernelIndex, KernelShape, LayerAttributes
from enginebox.trt_plugins.kv_pool import KVPool
from enginebox.trt_plugins.paged_attention import Batch, PagedAttention

BLOCK_SIZE = 16
TORCH_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}


@dataclass(frozen=True)
class Case:
    dtype: str
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int = 0
    alibi: bool = False
    window: int = 0
    soft_cap: float = 0.0
    fp8: bool = False
    sinks: bool = False
    bidirectional: bool = False

    @property
    def cache_dtype(self):
        return "fp8" if self.fp8 else self.dtype

    @property
    def shape(self):
        switches = self.alibi, self.window > 0, self.soft_cap > 0, self.sinks, self.bidirectional
        return KernelShape(
            self.dtype, BLOCK_SIZE, self.heads, self.kv_heads, self.head_dim, self.rotary_dim, *switches
        )

    def layer(self, index):
        sizes = self.heads, self.kv_heads, self.head_dim, self.rotary_dim
        return LayerAttributes(
            index,
            *sizes,
            int(self.alibi),
            self.window,
            self.head_dim**-0.5,
            1.25,
            self.soft_cap,
            int(self.bidirectional),
        )


CASES = {
    "32-alibi": Case("float16", 3, 3, 32, alibi=True),
    "32-bidirectional": Case("float16", 1, 1, 32, bidirectional=True),
    "64-groups-of-3": Case("bfloat16", 6, 2, 64, rotary_dim=64),
    "80-partly-rotary": Case("float16", 2, 2, 80, rotary_dim=20),
    "96-window": Case("float16", 7, 1, 96, rotary_dim=96, window=37),
    "128-fp8": Case("bfloat16", 8, 2, 128, rotary_dim=128, fp8=True),
    "128-plain": Case("float16", 4, 1, 128, rotary_dim=128),
    "256-window-soft-cap": Case("bfloat16", 2, 1, 256, rotary_dim=256, window=70, soft_cap=1.5),
    "512-sinks": Case("float16", 3, 1, 512, rotary_dim=512, sinks=True),
    "64-fp8-71-heads": Case("float16", 71, 1, 64, fp8=True),
}

# Each step lists (cached tokens, new tokens) by sequence. The lengths lie around the edges of blocks and tiles.
MIXED_STEP = [(0, 17), (15, 1), (130, 45), (64, 1), (0, 1), (63, 2), (200, 1)]
SPLIT_STEP = [(700, 1)]
# Too slow for the interpreter. On a GPU it takes the pipelined loops through many turns.
LONG_STEP = [(1500, 700), (9000, 1), (0, 300)]


def load_kernels(device, case, gpu_arch, folder):
    write_kernels(case.shape, gpu_arch, Path(folder), [case.cache_dtype])
    return Cubins(device, Path(folder))


def stored_cubins(device, kernels, dtype, gpu_arch, folder):
    """Compiled kernels other than attention's, as a bundle would hold them."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, kernel in kernels.items():
        (folder / f"{name}.cubin").write_bytes(kernel.cubin)
    records = {name: kernel.record for name, kernel in kernels.items()}
    KernelIndex(gpu_arch, KernelShape(dtype, 16, 1, 1, 16), records).write(folder)
    return Cubins(device, folder)


def attention_with_pool(device, cubins, case, layers, blocks):
    places = {layer: (0, layer, 0) for layer in range(layers)}
    pool = KVPool(device, cubins, case.cache_dtype, places, case.kv_heads * case.head_dim, blocks)
    return PagedAttention(device, cubins, pool)


def upload(device, tensor, to=None):
    tensor = torch.as_tensor(tensor).contiguous()
    to = to or device.allocate(tensor.nbytes)
    pinned = device.allocate_pinned(tensor.nbytes)
    ctypes.memmove(pinned, tensor.data_ptr(), tensor.nbytes)
    device.upload(to, ctypes.addressof(pinned), tensor.nbytes)
    return to


def download(device, address, shape, dtype):
    size = math.prod(shape) * dtype.itemsize
    pinned = device.allocate_pinned(size)
    device.download(ctypes.addressof(pinned), address, size)
    device.synchronize()
    return torch.frombuffer(bytearray(pinned), dtype=dtype).reshape(shape)


class Problem:
    """One step of attention on random numbers, in shuffled blocks whose unused slots hold NaN."""

    def __init__(self, case, step, seed=0):
        self.case, self.step = case, step
        random = torch.Generator().manual_seed(seed)
        widths = [-(-(cached + new) // BLOCK_SIZE) for cached, new in step]
        self.num_blocks = sum(widths) + 2
        order = torch.randperm(self.num_blocks, generator=random)
        self.tables = order[: sum(widths)].split(widths)
        self.positions = torch.cat([torch.arange(cached, cached + new) for cached, new in step])
        self.starts = list(itertools.accumulate((new for _, new in step), initial=0))

        heads = case.heads + 2 * case.kv_heads
        self.qkv = torch.randn(len(self.positions), heads, case.head_dim, generator=random).to(
            TORCH_TYPES[case.dtype]
        )
        # Angles as large as those at the end of a long context.
        self.angles = (self.positions[:, None] + 100_000) * torch.rand(case.rotary_dim // 2, generator=random)
        self.slopes = 0.5 ** torch.arange(2.0, case.heads + 2)
        self.sinks = torch.linspace(-2, 8, case.heads) if case.sinks else torch.full((case.heads,), -math.inf)
        self.pool = torch.full((self.num_blocks, case.kv_heads, 2, BLOCK_SIZE, case.head_dim), math.nan)
        for table, (cached, _) in zip(self.tables, step, strict=True):
            earlier = torch.randn(cached, case.kv_heads, 2, case.head_dim, generator=random)
            self.pool[self._places(table, 0, cached)] = earlier
        self.pool = self.pool.to(TORCH_TYPES[case.cache_dtype])

    def inputs(self, first_block=0, width=None):
        """Entries past a sequence's end, or before its window, name a block that does not exist."""
        tables = torch.full((len(self.step), width or max(map(len, self.tables)) + 1), 2**30)
        slots = []
        for row, table, (cached, new) in zip(tables, self.tables, self.step, strict=True):
            row[: len(table)] = table + first_block
            if self.case.window:
                row[: max(0, cached - self.case.window + 1) // BLOCK_SIZE] = 2**30
            at = torch.arange(cached, cached + new)
            slots.append(row[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE)
        return {
            "qkv": self.qkv,
            "slots": torch.cat(slots).int(),
            "query_starts": torch.tensor(self.starts).int(),
            "context_lens": torch.tensor([cached + new for cached, new in self.step]).int(),
            "block_tables": tables.int(),
            "position_terms": self.angles if self.case.rotary_dim else self.slopes,
            **({"sinks": self.sinks} if self.case.sinks else {}),
        }

    def check(self, output, pool):
        """Attention is checked on what was cached, so that the cache's rounding does not hide a fault."""
        case = self.case
        queries, keys, values = self.qkv.double().split([case.heads, case.kv_heads, case.kv_heads], 1)
        queries, fresh = self._rotated(queries), torch.stack([self._rotated(keys), values], 2)
        expected_pool, pool = self.pool.double(), pool.double()
        for table, (cached, new), start in zip(self.tables, self.step, self.starts, strict=False):
            rows = slice(start, start + new)
            expected_pool[self._places(table, cached, cached + new)] = fresh[rows]
            context = pool[self._places(table, 0, cached + new)]
            expected = self._attention(queries[rows], context, self.positions[rows])
            torch.testing.assert_close(
                output[rows].double(),
                expected,
                rtol=torch.finfo(output.dtype).eps,
                atol=_TOLERANCES[case.dtype],
            )
        half_a_step = torch.finfo(self.pool.dtype).eps / 2
        torch.testing.assert_close(pool, expected_pool, rtol=half_a_step, atol=1e-3, equal_nan=True)

    def _places(self, table, start, end):
        at = torch.arange(start, end)
        return table[at // BLOCK_SIZE], slice(None), slice(None), at % BLOCK_SIZE

    def _rotated(self, heads):
        half, gain = self.case.rotary_dim // 2, self.case.layer(0).rotary_gain
        turns = gain * torch.exp(1j * self.angles.double())[:, None]
        turned = torch.complex(heads[..., :half], heads[..., half : 2 * half]) * turns
        return torch.cat([turned.real, turned.imag, heads[..., 2 * half :]], -1)

    def _attention(self, queries, context, positions):
        case = self.case
        keys, values = context.repeat_interleave(case.heads // case.kv_heads, 1).unbind(2)
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * case.layer(0).scale
        if case.soft_cap:
            scores = torch.tanh(scores / case.soft_cap) * case.soft_cap
        distances = positions[:, None] - torch.arange(len(keys))
        if case.alibi:
            scores -= self.slopes[:, None, None] * distances
        if case.bidirectional:
            distances = distances.abs()
        hidden = (distances < 0) | (distances >= (case.window or math.inf))
        sinks = self.sinks.double()[:, None, None].expand(-1, len(queries), 1)
        weights = torch.cat([scores.masked_fill(hidden, -math.inf), sinks], -1).softmax(-1)[..., :-1]
        return torch.einsum("hqk,khd->qhd", weights, values)


def batch_for(device, inputs, case):
    tokens, (sequences, width) = len(inputs["slots"]), inputs["block_tables"].shape
    addresses = {name: upload(device, tensor) for name, tensor in inputs.items()}
    output = device.allocate(2 * tokens * case.heads * case.head_dim)
    return Batch(**addresses, output=output, tokens=tokens, sequences=sequences, table_width=width)


def _check_results(device, problem, batch, blocks):
    case = problem.case
    output = download(
        device, batch.output, (batch.tokens, case.heads, case.head_dim), TORCH_TYPES[case.dtype]
    )
    problem.check(output, download(device, blocks, problem.pool.shape, problem.pool.dtype))


def check_attention(device, cubins, case, step, first_block=0, layers=2):
    """In the last layer, with the blocks in use starting at `first_block`."""
    problem = Problem(case, step)
    attention = attention_with_pool(device, cubins, case, layers, first_block + problem.num_blocks)
    blocks = upload(
        device, problem.pool, to=attention.pool.address + attention.pool.bytes - problem.pool.nbytes
    )
    batch = batch_for(device, problem.inputs(first_block), case)
    attention.enqueue(case.layer(layers - 1), batch, device.stream)
    _check_results(device, problem, batch, blocks)


def check_far_blocks(device, cubins, case):
    """More than 2**32 bytes and 2**31 elements into a layer."""
    block_bytes = case.kv_heads * 2 * BLOCK_SIZE * case.head_dim * TORCH_TYPES[case.cache_dtype].itemsize
    check_attention(device, cubins, case, [(20, 3), (70, 1)], first_block=2**32 // block_bytes + 1, layers=1)


def check_replay(device, cubins, case):
    """A graph that was captured on short contexts serves any others."""
    short, long = Problem(case, [(0, 1), (3, 1)]), Problem(case, [(330, 1), (16, 1)], seed=1)
    attention = attention_with_pool(device, cubins, case, 1, long.num_blocks)
    batch = batch_for(device, short.inputs(width=32), case)
    graph = device.capture(lambda: attention.enqueue(case.layer(0), batch, device.stream))
    for problem in (long, short):
        upload(device, problem.pool, to=attention.pool.address)
        for name, tensor in problem.inputs(width=32).items():
            upload(device, tensor, to=getattr(batch, name))
        device.replay(graph)
        _check_results(device, problem, batch, attention.pool.address)


def check_block_copies(device, cubins, case):
    layers, blocks = 3, 5
    attention = attention_with_pool(device, cubins, case, layers, blocks)
    expected = torch.arange(attention.pool.bytes // 4, dtype=torch.int32).reshape(layers, blocks, -1)
    upload(device, expected, to=attention.pool.address)
    attention.pool.copy_blocks(upload(device, torch.tensor([[4, 0], [4, 2], [1, 3]]).int()), 3, device.stream)
    assert download(device, attention.pool.address, expected.shape, torch.int32).equal(
        expected[:, [4, 1, 4, 1, 4]]
    )
