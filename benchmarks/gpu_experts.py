"""Checks the experts' kernels on the GPU, then times one layer beside torch's grouped product in bfloat16.

gpu_check.py runs this. Both sides go through several routings in turn, so that no expert stays in the L2 cache.
"""

import contextlib
import functools
from dataclasses import replace

import numpy as np
import torch
from gpu_timings import copy_bandwidth, timer_for

from enginebox.trt_plugins.driver import Device
from enginebox.trt_plugins.experts import Experts, Routed

from support.expert_kernels import (
    EXPERT_FORMATS,
    Shape,
    check_experts,
    load_kernels,
    random_expert,
    random_routing,
)
from support.kernels import TORCH_TYPES, upload

# A shape and numbers of tokens: every height of tile, with and without splits and sorting, and ragged at every edge.
CHECKED = {Shape(8, 2, 1040, 528): (1, 3, 70, 150, 400), Shape(96, 8, 72, 48): (2, 300)}
TIMED_SHAPES = {
    "Mixtral-8x7B": Shape(experts=8, top_k=2, hidden_size=4096, size=14336),
    "Qwen3-30B-A3B": Shape(experts=128, top_k=8, hidden_size=2048, size=768),
    "gpt-oss-20b": Shape(experts=32, top_k=4, hidden_size=2880, size=2880),
}
# MXFP4 runs on NVFP4's kernels.
TIMED_FORMATS = ("bfloat16", "fp8-128", "int4-128", "nvfp4-bfloat16")
TIMED_TOKENS = (1, 32, 256, 2048)
_ROUTINGS = 16
_TOY = Shape(experts=2, top_k=1, hidden_size=16, size=16)
# Elsewhere torch reads the groups' sizes on the host, which a CUDA graph cannot do.
_CAPTURES_GROUPED_PRODUCTS = ("sm90", "sm100", "sm103")


def check_mixtures(gpu_arch, folder, dry_run, outcomes):
    for name in ["float16"] if dry_run else EXPERT_FORMATS:
        with outcomes.of(f"{name} experts"), contextlib.closing(Device()) as device:
            for shape, all_tokens in ({_TOY: [2]} if dry_run else CHECKED).items():
                gating = {"gathers": True, "limit": 1.5, "alpha": 1.702} if shape.hidden_size % 16 else {}
                layer = shape.layer(EXPERT_FORMATS[name], **gating)
                cubins = load_kernels(device, layer, gpu_arch, folder / name, [16] if dry_run else [])
                for tokens in all_tokens:
                    check_experts(device, cubins, layer, tokens, padding=tokens // 10)


def upload_noise(device, shape, format):
    """A small expert's words, repeated, are a valid large one, and far quicker to make."""
    layer, small = shape.layer(format), replace(shape, hidden_size=256, size=256).layer(format)
    sample, record = random_expert(small, seed=0)[0].view(small.record), np.zeros(1, layer.record)
    for matrix in ("gate_up", "down"):
        for field in record[matrix].dtype.names:
            record[matrix][field] = np.resize(sample[matrix][field], record[matrix][field].shape)
    address = device.allocate(layer.size)
    for expert in range(layer.experts):
        with device.temporarily():
            upload(device, record.view(np.uint8), address + expert * record.itemsize)
            device.synchronize()
    return address


def our_seconds(timer, shape, format, routings, gpu_arch, folder, tile_rows):
    """For each number of tokens in `routings`."""
    layer, seconds = shape.layer(format), {}
    with contextlib.closing(Device()) as device:
        cubins = load_kernels(device, layer, gpu_arch, folder, tile_rows)
        experts = Experts(device, cubins, [layer], [upload_noise(device, shape, format)], max(routings))

        def enqueue(steps):
            for routed in steps:
                experts.enqueue(0, routed, device.stream)

        for tokens, choices in routings.items():
            x = torch.randn(tokens, shape.hidden_size).to(TORCH_TYPES[format.dtype])
            address, output = upload(device, x), device.allocate(x.nbytes)
            steps = [
                Routed(address, upload(device, ids), upload(device, gains), output, tokens)
                for ids, gains in choices
            ]
            graph = device.capture(functools.partial(enqueue, steps))
            seconds[tokens] = timer.seconds(functools.partial(device.replay, graph), device.synchronize)
    return seconds


def grouped_mixture(x, gate_up, down, ids, gains):
    """The steps of transformers' `grouped_mm` experts."""
    sorted_ids, order = ids.flatten().sort()
    numbers = torch.arange(len(down), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(sorted_ids, numbers, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends).chunk(2, dim=1)
    outputs = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, ends)
    by_pair = torch.empty_like(outputs).index_copy_(0, order, outputs)
    return (by_pair.unflatten(0, ids.shape) * gains[..., None].to(x.dtype)).sum(1)


def peer_seconds(timer, shape, choices, gpu_arch):
    kind = {"dtype": torch.bfloat16, "device": timer.torch_device}
    gate_up = torch.randn(shape.experts, 2 * shape.size, shape.hidden_size, **kind)
    down = torch.randn(shape.experts, shape.hidden_size, shape.size, **kind)
    choices = [[torch.from_numpy(each).to(timer.torch_device) for each in choice] for choice in choices]
    x = torch.randn(len(choices[0][0]), shape.hidden_size, **kind)

    def run_layer(layer):
        grouped_mixture(x, gate_up, down, *choices[layer])

    return timer.torch_seconds(run_layer, in_a_graph=gpu_arch in _CAPTURES_GROUPED_PRODUCTS)


def print_expert_timings(gpu_arch, folder, dry_run):
    timer, shapes, names, all_tokens = timer_for(dry_run), TIMED_SHAPES, TIMED_FORMATS, TIMED_TOKENS
    bandwidth = copy_bandwidth(timer)
    if dry_run:
        shapes, names, all_tokens = {"toy": _TOY}, ["float16"], [1]
    else:
        timer = replace(timer, layers=_ROUTINGS, replays=3, rounds=3)
    if gpu_arch not in _CAPTURES_GROUPED_PRODUCTS:
        print(f"\nOn {gpu_arch} torch runs its experts without a CUDA graph.")
    print(
        "\n| Experts | Weights | Tokens | Ours, us | torch, us | Speed, ours to torch's | Of copy bandwidth |"
    )
    print("|---|---|---|---|---|---|---|")
    for model, shape in shapes.items():
        routings = {
            tokens: [random_routing(shape, tokens, seed, skew=0) for seed in range(timer.layers)]
            for tokens in all_tokens
        }
        peer = {tokens: peer_seconds(timer, shape, routings[tokens], gpu_arch) for tokens in all_tokens}
        for name in names:
            format, tile_rows = EXPERT_FORMATS[name], [16] if dry_run else []
            timed = our_seconds(timer, shape, format, routings, gpu_arch, folder / name, tile_rows)
            for tokens, ours in timed.items():
                experts_read = np.mean([len(np.unique(ids)) for ids, _ in routings[tokens]])
                size = experts_read * shape.layer(format).record.itemsize
                cells = model, name, tokens, f"{ours * 1e6:.1f}", f"{peer[tokens] * 1e6:.1f}"
                shares = f"{peer[tokens] / ours:.2f}x | {size / ours / bandwidth:.0%}"
                print("|", " | ".join(map(str, cells)), f"| {shares} |", flush=True)
