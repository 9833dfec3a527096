"""Checks the packed products on the GPU, then times them beside torch's product of the same weights in 16 bits.

gpu_check.py runs this. Both sides replay CUDA graphs, and go through copies of the matrix in turn, so that none
stays in the L2 cache.
"""

import contextlib
from dataclasses import replace

import numpy as np
import torch
from gpu_timings import copy_bandwidth, timer_for

from enginebox.trt_plugins.driver import Device
from enginebox.trt_plugins.packed_products import Operands
from enginebox.trt_plugins.packed_weights import pack_weights

from support.kernels import TORCH_TYPES, upload
from support.products import FORMATS, check_product, load_products

# (rows, outputs, inputs): every height of tile, with and without splits, and ragged at every edge.
CHECKED = [(1, 1040, 4112), (17, 80, 208), (33, 1040, 4112), (130, 144, 4112), (1100, 4112, 1040)]
TIMED_FORMATS = ("int4-128", "nvfp4-bfloat16", "fp8-128")
# Llama-3-8B's attention output, and its gate and up together, as (outputs, inputs).
TIMED_MATRICES = [(4096, 4096), (28672, 4096)]
TIMED_ROWS = (1, 32, 256, 2048)
_PAST_THE_CACHE_BYTES = 256 << 20


def check_products(gpu_arch, folder, dry_run, outcomes):
    for name in ["int4-128"] if dry_run else FORMATS:
        with outcomes.of(f"{name} products"), contextlib.closing(Device()) as device:
            products = load_products(device, FORMATS[name], gpu_arch, folder / name)
            for sizes in [(2, 16, 208)] if dry_run else CHECKED:
                check_product(device, products, FORMATS[name], *sizes)


def random_weights(product):
    random = np.random.default_rng(0)
    # Clearing a bit keeps FP8 codes clear of NaN.
    codes = random.integers(0, 256, (product.output_size, product.input_size), np.uint8) & 0xBF
    shape = product.output_size, product.input_size // product.group_size
    if product.code_name == "fp4":
        return pack_weights(product, codes, random.integers(0x30, 0x40, shape, np.uint8))
    return pack_weights(product, codes, random.uniform(0.005, 0.01, shape).astype(np.float32))


def timings(timer, format, matrix, all_rows, gpu_arch, folder):
    """For each number of rows: our seconds, torch's, and the bytes of weights that we read."""
    product, dtype = format.product(*matrix), TORCH_TYPES[format.dtype]
    packed = random_weights(product)
    size = sum(each.nbytes for each in packed)
    if timer.torch_device != "cpu":
        timer = replace(timer, layers=-(-_PAST_THE_CACHE_BYTES // size), replays=5, rounds=3)
    plain = torch.randn(timer.layers, *matrix, dtype=dtype, device=timer.torch_device)
    with contextlib.closing(Device()) as device:
        products = load_products(device, format, gpu_arch, folder)
        copies = [[upload(device, each) for each in packed] for _ in range(timer.layers)]
        for rows in all_rows:
            x = torch.randn(rows, product.input_size).to(dtype)
            address, output = upload(device, x), device.allocate(2 * rows * product.output_size)
            layers = [Operands(address, *weights, output, rows) for weights in copies]
            ours = _our_seconds(timer, device, products, product, layers)
            yield rows, ours, _peer_seconds(timer, x.to(timer.torch_device), plain), size


def _our_seconds(timer, device, products, product, layers):
    def enqueue():
        for operands in layers:
            products.enqueue(product, operands, device.stream)

    graph = device.capture(enqueue)
    return timer.seconds(lambda: device.replay(graph), device.synchronize)


def _peer_seconds(timer, x, weights):
    return timer.torch_seconds(lambda layer: torch.nn.functional.linear(x, weights[layer]))


def print_product_timings(gpu_arch, folder, dry_run):
    timer, names, matrices, all_rows = timer_for(dry_run), TIMED_FORMATS, TIMED_MATRICES, TIMED_ROWS
    if dry_run:
        names, matrices, all_rows = names[:1], [(16, 128)], [1]
    bandwidth = copy_bandwidth(timer)
    print(
        "\n| Weights | Matrix | Rows | Ours, us | torch in 16 bits, us | Speed, ours to torch's | Of copy bandwidth |"
    )
    print("|---|---|---|---|---|---|---|")
    for name in names:
        for matrix in matrices:
            for rows, ours, peer, size in timings(
                timer, FORMATS[name], matrix, all_rows, gpu_arch, folder / name
            ):
                cells = name, f"{matrix[0]} x {matrix[1]}", rows, f"{ours * 1e6:.1f}", f"{peer * 1e6:.1f}"
                shares = f"{peer / ours:.2f}x | {size / ours / bandwidth:.0%}"
                print("|", " | ".join(map(str, cells)), f"| {shares} |", flush=True)
