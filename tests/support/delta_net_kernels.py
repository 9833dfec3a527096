"""Runs the gated delta net's kernels as the plugin does. benchmarks/gpu_check.py uses this too."""

import torch

from enginebox.trt_plugins.cubins import Cubins
from enginebox.trt_plugins.delta_net import DeltaNetBatch, DeltaNets
from enginebox.trt_plugins.delta_net_compiler import compile_delta_nets
from enginebox.trt_plugins.interface import KernelIndex, KernelShape

from .delta_net import Problem, step_inputs
from .kernels import TORCH_TYPES, download, upload

# Of a typical token's error, as a share of its result. A few have far more, where a query nearly misses every key.
_TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3}
_WORST_TO_TYPICAL = 20
_PADDING_TOKENS = 2

# The new tokens of each sequence in each step. They lie around the ends of the tail, the tiles and the chunks.
MIXED_STEPS = [(1, 66, 8), (9, 1, 2), (1, 1, 1)]
# Too slow for the interpreter. On a GPU it takes the pipelined loop through many turns.
LONG_STEPS = [(1500, 1, 64, 17), (1, 700, 129, 3), (1, 1, 1, 1)]


def load_delta_nets(device, net, dtype, gpu_arch, folder, max_tokens):
    kernels = compile_delta_nets([net], dtype, gpu_arch)
    folder.mkdir(parents=True, exist_ok=True)
    for name, kernel in kernels.items():
        (folder / f"{name}.cubin").write_bytes(kernel.cubin)
    records = {name: kernel.record for name, kernel in kernels.items()}
    KernelIndex(gpu_arch, KernelShape(dtype, 16, 1, 1, 16), records).write(folder)
    return DeltaNets(device, Cubins(device, folder), max_tokens)


def batch_for(device, problem, inputs, states):
    tokens, net = len(inputs["projected"]), problem.net
    output = torch.full((tokens, net.output_size), torch.nan, dtype=problem.dtype)
    return DeltaNetBatch(
        **{
            name: upload(device, each)
            for name, each in (problem.weights | inputs | {"output": output}).items()
        },
        states=states,
        tokens=tokens,
        sequences=len(inputs["state_slots"]),
        has_prompts=bool(inputs["query_starts"].diff().max() > 1),
    )


def check_delta_net(device, net, dtype, gpu_arch, folder, steps):
    """Each step is a captured graph, with a padding sequence and padding tokens. Unused memory holds NaN.

    Even sequences keep to one slot, and odd ones move to a new one at each step.
    """
    problem, count = Problem(net, TORCH_TYPES[dtype]), len(steps[0])
    nets = load_delta_nets(device, net, dtype, gpu_arch, folder, max(map(sum, steps)) + _PADDING_TOKENS)
    sequences = [problem.sequence(sum(sizes)).split(sizes) for sizes in zip(*steps, strict=True)]
    expected = [problem.expected(torch.cat(parts)).split(list(map(len, parts))) for parts in sequences]
    pool = torch.full((count * len(steps) + 1, net.state_size), torch.nan)
    states, sources = upload(device, pool), [-1] * count

    for step in range(len(steps)):
        destinations = [index + count * step * (index % 2) for index in range(count)]
        parts = [each[step] for each in sequences]
        inputs = step_inputs([*parts, parts[0][:0]], [*zip(sources, destinations, strict=True), (-1, -1)])
        inputs["projected"] = torch.nn.functional.pad(
            inputs["projected"], (0, 0, 0, _PADDING_TOKENS), value=torch.nan
        )
        batch = batch_for(device, problem, inputs, states)
        device.replay(device.capture(lambda batch=batch: nets.enqueue(net, batch, device.stream)))

        output = download(device, batch.output, (batch.tokens, net.output_size), problem.dtype)
        results, padding = output.double().split([sum(steps[step]), _PADDING_TOKENS])
        assert not padding.any()
        wanted = torch.cat([each[step] for each in expected])
        errors = (results - wanted).norm(dim=1) / wanted.norm(dim=1) / _TOLERANCES[dtype]
        assert errors.median() < 1 and errors.max() < _WORST_TO_TYPICAL, errors

        before, pool = pool, download(device, states, pool.shape, torch.float32)
        others = [slot for slot in range(len(pool)) if slot not in destinations]
        assert pool[others].view(torch.int32).equal(before[others].view(torch.int32))
        sources = destinations
