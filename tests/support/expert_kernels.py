"""Runs the kernels of the Experts plugin as it does, beside the same mixture in float64.

benchmarks/gpu_experts.py uses this too, on machines that have only NumPy, torch, Triton and cuda-bindings.
"""

from dataclasses import dataclass

import numpy as np
import torch

from enginebox.trt_plugins.expert_compiler import compile_experts
from enginebox.trt_plugins.expert_weights import ExpertLayer, ExpertMatrix
from enginebox.trt_plugins.experts import Experts, Routed

from .kernels import TORCH_TYPES, download, stored_cubins, upload
from .products import FORMATS, Format, random_matrix

EXPERT_FORMATS = {
    "float16": Format(None, None, "float16"),
    "bfloat16": Format(None, None, "bfloat16"),
    **FORMATS,
}
# Of the type's rounding, which the weights, the hidden values, each pair's output and the result meet.
_TOLERANCES = {"float16": 12 * 2.0**-11, "bfloat16": 12 * 2.0**-8}
_ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}
_GARBAGE_IDS = [-1, 2**31 - 1, -(2**31), 512]


@dataclass(frozen=True)
class Shape:
    experts: int
    top_k: int
    hidden_size: int
    size: int

    def layer(self, format, gathers=False, activation="silu", **clamp):
        def matrix(outputs, inputs):
            return ExpertMatrix(format.code, format.dtype, outputs, inputs, format.group_size or inputs)

        width = self.hidden_size + -self.hidden_size % 16
        matrices = matrix(2 * self.size, width), matrix(width, self.size)
        return ExpertLayer(
            0, self.experts, self.top_k, self.hidden_size, *matrices, gathers, activation, **clamp
        )


def load_kernels(device, layer, gpu_arch, folder, tile_rows=()):
    kernels = compile_experts([layer], gpu_arch, tile_rows)
    return stored_cubins(device, kernels, layer.down.dtype, gpu_arch, folder)


def random_expert(layer, seed):
    """Its record, and a function that applies it to float64 rows."""
    record, random = np.zeros(1, layer.record), np.random.default_rng(seed)
    gate_up, gate_up_bias = _fill(record["gate_up"], layer.gate_up, random)
    down, down_bias = _fill(record["down"], layer.down, random)
    sources = np.arange(layer.gate_up.inputs)
    if layer.gathers:
        sources = random.permutation(np.where(sources < layer.hidden_size, sources, -1))
        record["sources"] = sources

    def apply(x):
        sums = (x[:, sources] * torch.from_numpy(sources >= 0)) @ gate_up.T + gate_up_bias
        gate, up = (part.flatten(1) for part in sums.unflatten(1, (-1, 2, 8)).unbind(2))
        if layer.limit:
            gate = gate.clamp(max=layer.limit)
            hidden = gate * torch.sigmoid(layer.alpha * gate) * (up.clamp(-layer.limit, layer.limit) + 1)
        else:
            hidden = _ACTIVATIONS[layer.activation](gate) * up
        return (hidden @ down.T + down_bias)[:, : layer.hidden_size]

    return record.view(np.uint8), apply


def _fill(record, matrix, random):
    """With rows of length 1, so that the activation sees values on both sides of its bend."""
    if matrix.code:
        format = Format(matrix.code, matrix.group_size, matrix.dtype)
        packed, weights = random_matrix(format, matrix.outputs, matrix.inputs, random.integers(1 << 30))
        record["codes"], record["scales"], record["row_scales"] = packed
    else:
        shape = matrix.outputs, matrix.chunks, 64
        values = torch.from_numpy(random.standard_normal(shape, np.float32)).to(TORCH_TYPES[matrix.dtype])
        record["codes"], record["row_scales"] = values.view(torch.int32).transpose(0, 1).numpy(), 1
        weights = values.flatten(1)[:, : matrix.inputs].double().numpy()
    lengths = np.linalg.norm(weights, axis=1) + 1e-6
    record["row_scales"] /= lengths
    record["biases"] = random.normal(0, 0.5, matrix.outputs)
    return torch.from_numpy(weights / lengths[:, None]), torch.from_numpy(record["biases"][0].copy())


def random_routing(layer, tokens, seed=0, among=None, skew=2):
    """With a skew, some experts get several tiles and some none."""
    random = np.random.default_rng(seed)
    among = np.arange(layer.experts) if among is None else np.array(among)
    scores = random.gumbel(size=(tokens, len(among))) + skew * random.normal(size=len(among))
    ids = among[np.argsort(-scores, axis=1)[:, : layer.top_k]].astype(np.int32)
    return ids, random.uniform(0.1, 1, ids.shape).astype(np.float32)


def check_experts(device, cubins, layer, tokens, padding=0, among=None):
    """A graph is captured on one routing and replayed on another. The last `padding` rows hold garbage.

    Only the experts `among` are chosen, or have weights at all.
    """
    dtype, real = TORCH_TYPES[layer.down.dtype], tokens - padding
    ids, gains = random_routing(layer, tokens, among=among)
    address, functions = device.allocate(layer.size), {}
    for expert in np.unique(ids).tolist():
        record, functions[expert] = random_expert(layer, seed=expert)
        upload(device, record, address + expert * len(record))
    experts = Experts(device, cubins, [layer], [address], tokens)

    x = 2 * torch.randn(tokens, layer.hidden_size, generator=torch.Generator().manual_seed(tokens)).to(dtype)
    x[real:], gains[real:], ids[real:] = torch.nan, np.nan, np.resize(_GARBAGE_IDS, ids[real:].shape)
    unwritten = torch.full((tokens + 1, layer.hidden_size), torch.nan, dtype=dtype)
    routed = Routed(*(upload(device, each) for each in (x, np.zeros_like(ids), gains, unwritten)), tokens)
    graph = device.capture(lambda: experts.enqueue(0, routed, device.stream))
    upload(device, ids, routed.expert_ids)
    device.replay(graph)
    result = download(device, routed.output, unwritten.shape, dtype)
    assert result[tokens:].isnan().all(), "it wrote past its output"

    terms = torch.zeros(real, layer.top_k, layer.hidden_size, dtype=torch.float64)
    for expert, apply in functions.items():
        rows, choices = np.nonzero(ids[:real] == expert)
        terms[rows, choices] = apply(x[rows].double()) * torch.from_numpy(gains[rows, choices, None])
    expected = terms.sum(1)
    errors = (result[:real].double() - expected).abs() / expected.square().mean(1, keepdim=True).sqrt()
    assert (errors <= _TOLERANCES[layer.down.dtype]).all(), errors.max()
