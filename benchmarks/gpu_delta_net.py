"""Checks the gated delta net on the GPU, then times one layer of it at Qwen3.5-9B's shapes. gpu_check.py runs this.

torch has no such operation, so the peer is the same layer's two matrix products. Both sides replay CUDA graphs, and
go through several layers in turn, so that neither states nor weights stay in the L2 cache.
"""

import contextlib
from dataclasses import replace

import torch
from gpu_timings import copy_bandwidth, timer_for
from torch.nn.functional import linear

from enginebox.trt_plugins.driver import Device

from support.delta_net import QWEN3_5_9B, RAGGED, Problem, attributes, step_inputs
from support.delta_net_kernels import LONG_STEPS, MIXED_STEPS, batch_for, check_delta_net, load_delta_nets
from support.kernels import TORCH_TYPES, upload

CHECKED = {
    "Qwen3.5-9B": (QWEN3_5_9B, "bfloat16", LONG_STEPS),
    "an eighth of Qwen3.5-27B": (attributes(2, 6, 128, 128), "float16", LONG_STEPS),
    "ragged heads": (RAGGED, "float16", MIXED_STEPS),
}
HIDDEN_SIZE = 4096
# (sequences, new tokens in each)
WORKLOADS = [(1, 1), (32, 1), (256, 1), (32, 4), (1, 2048), (16, 128)]
_PAST_THE_CACHE_BYTES = 256 << 20


def check_delta_nets(gpu_arch, folder, dry_run, outcomes):
    cases = {"toy": (RAGGED, "float16", [(9, 1)])} if dry_run else CHECKED
    for name, (net, dtype, steps) in cases.items():
        with outcomes.of(f"delta net: {name}"), contextlib.closing(Device()) as device:
            check_delta_net(device, net, dtype, gpu_arch, folder / name, steps)


def our_seconds(timer, net, dtype, workload, gpu_arch, folder):
    sequences, new = workload
    problem, states = Problem(net, TORCH_TYPES[dtype]), torch.randn(sequences, net.state_size) / 10
    if timer.torch_device != "cpu" and new == 1:
        timer = replace(timer, layers=-(-_PAST_THE_CACHE_BYTES // states.nbytes))
    inputs = step_inputs([problem.sequence(new)] * sequences, [(slot, slot) for slot in range(sequences)])
    with contextlib.closing(Device()) as device:
        nets = load_delta_nets(device, net, dtype, gpu_arch, folder, sequences * new)
        batch = batch_for(device, problem, inputs, states=0)
        layers = [batch._replace(states=upload(device, states)) for _ in range(timer.layers)]

        def enqueue():
            for layer in layers:
                nets.enqueue(net, layer, device.stream)

        graph = device.capture(enqueue)
        return timer.seconds(lambda: device.replay(graph), device.synchronize)


def product_seconds(timer, net, dtype, hidden_size, tokens):
    kind = {"dtype": TORCH_TYPES[dtype], "device": timer.torch_device}
    x, results = torch.randn(tokens, hidden_size, **kind), torch.randn(tokens, net.output_size, **kind)
    before = torch.randn(timer.layers, net.input_size, hidden_size, **kind)
    after = torch.randn(timer.layers, hidden_size, net.output_size, **kind)
    return timer.torch_seconds(lambda layer: (linear(x, before[layer]), linear(results, after[layer])))


def print_delta_net_timings(gpu_arch, folder, dry_run):
    timer, net, dtype, hidden_size, workloads = (
        timer_for(dry_run),
        QWEN3_5_9B,
        "bfloat16",
        HIDDEN_SIZE,
        WORKLOADS,
    )
    if dry_run:
        net, dtype, hidden_size, workloads = RAGGED, "float16", 16, [(1, 1)]
    bandwidth = copy_bandwidth(timer)
    print(
        "\n| Delta net | Batch | Ours, us | The layer's products, us | Ours to theirs | Of copy bandwidth |"
    )
    print("|---|---|---|---|---|---|")
    for sequences, new in workloads:
        ours = our_seconds(timer, net, dtype, (sequences, new), gpu_arch, folder)
        products = product_seconds(timer, net, dtype, hidden_size, sequences * new)
        state_traffic = 2 * 4 * sequences * net.state_size
        step, share = (
            ("1 token", f"{state_traffic / ours / bandwidth:.0%}") if new == 1 else (f"{new} tokens", "")
        )
        cells = step, sequences, f"{ours * 1e6:.1f}", f"{products * 1e6:.1f}", f"{ours / products:.2f}", share
        print("|", " | ".join(map(str, cells)), "|", flush=True)
