"""One layer's attention at Llama-3-8B's shapes, beside torch's fastest on contiguous KV. gpu_check.py runs this.

Ours reads shuffled blocks, and its time includes rotating the queries and keys and writing the cache. Both sides
replay CUDA graphs, and go through several layers in turn so that no layer's KV stays in the L2 cache.
"""

import contextlib
import ctypes
import functools
import time
import warnings
from dataclasses import dataclass, replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from enginebox.trt_plugins.driver import Device
from enginebox.trt_plugins.interface import supports_fp8

from support.kernels import BLOCK_SIZE, TORCH_TYPES, Case, attention_with_pool, batch_for, load_kernels

LLAMA_3_8B = Case("bfloat16", heads=32, kv_heads=8, head_dim=128, rotary_dim=128)
# (sequences, context, new tokens in each)
WORKLOADS = [(64, 2048, 1), (1, 32768, 1), (8, 1024, 1), (1, 2048, 2048), (1, 8192, 8192), (8, 512, 512)]
PEERS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


@dataclass(frozen=True)
class Timer:
    torch_device: str = "cuda"
    layers: int = 4
    replays: int = 20
    rounds: int = 5

    def seconds(self, replay, synchronize):
        """For one layer: the best round, after one to warm up."""
        times = []
        for _ in range(1 + self.rounds):
            synchronize()
            began = time.perf_counter()
            for _ in range(self.replays):
                replay()
            synchronize()
            times.append(time.perf_counter() - began)
        return min(times[1:]) / (self.replays * self.layers)

    def torch_seconds(self, run_layer, in_a_graph=True):
        def run():
            for layer in range(self.layers):
                run_layer(layer)

        run()
        if self.torch_device == "cpu":
            return self.seconds(run, lambda: None)
        if not in_a_graph:
            return self.seconds(run, torch.cuda.synchronize)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        return self.seconds(graph.replay, torch.cuda.synchronize)


def timer_for(dry_run):
    return Timer("cpu", layers=1, replays=1, rounds=1) if dry_run else Timer()


@functools.cache
def copy_bandwidth(timer):
    """Bytes read and written a second."""
    size = 1 << 20 if timer.torch_device == "cpu" else 1 << 30
    source = torch.ones(size // 4, dtype=torch.int32, device=timer.torch_device)
    to = torch.empty_like(source)
    return 2 * size / timer.torch_seconds(lambda _: to.copy_(source))


def our_seconds(timer, case, workload, gpu_arch, folder):
    sequences, context, new = workload
    width = context // BLOCK_SIZE
    tables = torch.randperm(sequences * width).reshape(sequences, width).int()
    positions = torch.arange(context - new, context)
    inputs = {
        "qkv": torch.randn(sequences * new, (case.heads + 2 * case.kv_heads) * case.head_dim).bfloat16(),
        "slots": (tables[:, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE).flatten().int(),
        "query_starts": torch.arange(sequences + 1).int() * new,
        "context_lens": torch.full((sequences,), context).int(),
        "block_tables": tables,
        "position_terms": positions.repeat(sequences)[:, None]
        * 5e5 ** -torch.linspace(0, 1, case.rotary_dim // 2),
    }
    with contextlib.closing(Device()) as device:
        cubins = load_kernels(device, case, gpu_arch, folder)
        attention = attention_with_pool(device, cubins, case, timer.layers, sequences * width)
        _fill_with_noise(device, attention, TORCH_TYPES[case.cache_dtype])
        batch = batch_for(device, inputs, case)

        def enqueue():
            for layer in range(timer.layers):
                attention.enqueue(case.layer(layer), batch, device.stream)

        enqueue()
        graph = device.capture(enqueue)
        return timer.seconds(lambda: device.replay(graph), device.synchronize)


def _fill_with_noise(device, attention, dtype):
    """Zeros would draw less power, and so run at a higher clock."""
    noise = torch.randn(1 << 22).to(dtype)
    pinned = device.allocate_pinned(noise.nbytes)
    ctypes.memmove(pinned, noise.data_ptr(), noise.nbytes)
    for offset in range(0, attention.pool.bytes, noise.nbytes):
        size = min(noise.nbytes, attention.pool.bytes - offset)
        device.upload(attention.pool.address + offset, ctypes.addressof(pinned), size)


def peer_seconds(timer, case, workload):
    """The fastest time, and whose it is."""
    sequences, context, new = workload
    kind = {"dtype": torch.bfloat16, "device": timer.torch_device}
    queries = torch.randn(sequences, case.heads, new, case.head_dim, **kind)
    cache = torch.randn(timer.layers, 2, sequences, case.kv_heads, context, case.head_dim, **kind)
    ways = [(queries, {"is_causal": new > 1, "enable_gqa": True})]
    if new == 1:  # a group's heads may also pass for several queries of one head
        ways.append((queries.reshape(sequences, case.kv_heads, -1, case.head_dim), {}))

    times = []
    for peer in PEERS:
        for rows, options in ways:

            def run_layer(layer, rows=rows, options=options):
                scaled_dot_product_attention(rows, *cache[layer], **options)

            # A backend that cannot take these shapes warns and raises.
            with (
                contextlib.suppress(RuntimeError),
                warnings.catch_warnings(record=True),
                sdpa_kernel(peer),
            ):
                times.append((timer.torch_seconds(run_layer), peer.name.removesuffix("_ATTENTION").lower()))
    return min(times)


def print_timings(gpu_arch, folder, dry_run):
    timer, case, workloads = timer_for(dry_run), LLAMA_3_8B, WORKLOADS
    if dry_run:
        case, workloads = Case("bfloat16", 6, 2, 64, rotary_dim=64), [(2, 32, 1), (1, 16, 16)]

    bandwidth = copy_bandwidth(timer)
    print(f"\nCopy bandwidth: {bandwidth / 1e9:.0f} GB/s, reads and writes together\n")
    print(
        "| Step | Batch | Context | KV type | Ours, us | torch, us | Speed, ours to torch's | Of copy bandwidth |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for workload in workloads:
        sequences, context, new = workload
        peer, peer_name = peer_seconds(timer, case, workload)
        for each in [case, replace(case, fp8=True)] if supports_fp8(gpu_arch) else [case]:
            ours = our_seconds(timer, each, workload, gpu_arch, folder)
            kv_bytes = (
                sequences
                * context
                * 2
                * case.kv_heads
                * case.head_dim
                * TORCH_TYPES[each.cache_dtype].itemsize
            )
            step, share = ("decode", f"{kv_bytes / ours / bandwidth:.0%}") if new == 1 else ("prefill", "")
            cells = (
                step,
                sequences,
                context,
                each.cache_dtype,
                f"{ours * 1e6:.1f}",
                f"{peer * 1e6:.1f} ({peer_name})",
            )
            print("|", " | ".join(map(str, cells)), f"| {peer / ours:.2f}x | {share} |", flush=True)
