"""A checkpoint's tensors in float32 and under transformers' names, for those that transformers cannot load itself."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import torch

from ...runtime.util.tensor_names import plain_name
from ..checkpoint import mistral_params
from ..checkpoint.config import ModelConfig
from ..model.matrix import Matrix
from ..model.names import WeightNames
from ..model.spec import Experts
from ..quantization.packed import PackedReader
from ..tensors import Tensors

_MISTRAL_MODULES = {
    "tok_embeddings": "embed_tokens",
    "output": "lm_head",
    "attention_norm": "input_layernorm",
    "attention": "self_attn",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward": "mlp",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}


def plain_state(config: ModelConfig, tensors: Tensors, packed: PackedReader | None) -> dict[str, Any]:
    """Of the quantised layers it has those that export read, and so not those of a vision tower that was left out."""
    state = {}
    for name, stored_name in tensors.stored_names().items():
        owner = _quantised_owner(name, packed) if packed else None
        if packed is None or owner is None:
            state[stored_name] = torch.from_numpy(tensors.read(name).astype(np.float32))
            continue
        is_module = name.startswith(f"{owner}.")
        key = stored_name.removesuffix(name) + (f"{owner}.weight" if is_module else owner)
        if key in state:
            continue
        if owner in packed.fused:
            state[key] = _fused_experts(packed, owner)
        elif owner in packed.shapes:
            weight = _widened(packed.read(owner, *packed.shapes[owner], wide_inputs=True))
            is_transposed = config.names.transposed and owner not in config.names.lm_head
            state[key] = weight.T if is_transposed else weight
    keys = {plain_name(key): key for key in state}
    for index, layer in enumerate(config.spec.layers):
        if isinstance(layer.feed_forward, Experts):
            _fuse_separate_experts(state, keys, config.names, index, layer.feed_forward)
    if config.names is mistral_params.NAMES:
        return _from_mistral_layout(state, config.spec.attentions[0].head_dim)
    return state


def transformers_path(mistral_name: str) -> str:
    return ".".join(_MISTRAL_MODULES.get(part, part) for part in mistral_name.split("."))


def _quantised_owner(name: str, packed: PackedReader) -> str | None:
    """The quantised layer, or fused tensor of experts, whose weights this tensor helps to store."""
    if name.endswith((".bias", "_bias")):
        return None
    module, _, last = name.rpartition(".")
    words = last.split("_")
    parameters = [f"{module}.{'_'.join(words[:count])}" for count in range(1, len(words) + 1)]
    fused = next((each for each in parameters if each in packed.fused), None)
    return fused or (module if packed.holds(module) else None)


def _fused_experts(packed: PackedReader, name: str) -> Any:
    count, outputs, inputs, transposed = packed.fused[name]
    fused = torch.empty((count, inputs, outputs) if transposed else (count, outputs, inputs))
    for expert in range(count):
        weight = _widened(packed.read_expert(name, expert, count, outputs, inputs, transposed))
        fused[expert] = weight.T if transposed else weight
    return fused


def _fuse_separate_experts(
    state: dict[str, Any], keys: dict[str, str], names: WeightNames, layer: int, experts: Experts
) -> None:
    """transformers does this itself for only some families. `keys` maps plain names to those of `state`."""
    prefix, layout = names.layer.format(layer), names.experts
    stored = next((each for each in layout.separate if f"{prefix}.{each[0].format(0)}.weight" in keys), None)
    if stored is None:
        return
    first = f"{stored[0].format(0)}.weight"
    stored_prefix = keys[f"{prefix}.{first}"].removesuffix(first)

    def stack(module: str, kind: str) -> Any:
        modules = [module.format(expert) for expert in range(experts.count)]
        return torch.stack([state.pop(f"{stored_prefix}{each}.{kind}") for each in modules])

    for kind, suffix in [("weight", ""), ("bias", "_bias")] if experts.bias else [("weight", "")]:
        gate, up, down = (stack(module, kind) for module in stored)
        gate_up = torch.stack([gate, up], dim=2 if layout.interleaved else 1).flatten(1, 2)
        for name, fused in zip(layout.fused[-1], (gate_up, down), strict=True):
            state[stored_prefix + name + suffix] = fused.transpose(1, -1) if layout.transposed else fused


def _widened(matrix: Matrix) -> Any:
    return torch.from_numpy(matrix.widened("float32").values)


def _from_mistral_layout(state: dict[str, Any], head_dim: int) -> dict[str, Any]:
    renamed = {}
    for name, tensor in state.items():
        if re.fullmatch(mistral_params.NAMES.vision, name):
            continue
        if name.endswith(("wq.weight", "wk.weight")):
            heads = tensor.unflatten(0, (-1, head_dim))
            tensor = torch.cat([heads[:, 0::2], heads[:, 1::2]], dim=1).flatten(0, 1)
        path = transformers_path(name)
        renamed[path if path.startswith("lm_head") else f"model.{path}"] = tensor
    return renamed
