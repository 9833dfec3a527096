"""Reads the matrices that PEFT saves, and refuses any other tensor by name."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Mapping, NamedTuple

import numpy as np

from ..errors import EngineboxError
from .peft_config import ADAPTER_CONFIG, MERGE, read_config, weights_file

if TYPE_CHECKING:
    from numpy.typing import NDArray

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_[AB]\.weight")
_SAFETENSORS_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class Factors(NamedTuple):
    """What is added to a matrix of [outputs, inputs] is b @ a."""

    a: NDArray[np.float32]
    b: NDArray[np.float32]


def read_factors(folder: Path) -> dict[str, Factors]:
    """By the names of their modules, with the adapter's scale multiplied into `b`."""
    config, file = read_config(folder), weights_file(folder)
    tensors = _read_safetensors(file) if file.suffix == ".safetensors" else _read_bin(file)
    factors = {}
    for name in sorted(tensors):
        match = _FACTOR.fullmatch(name)
        if match is None:
            what = "An adapter cannot change embeddings" if "embed" in name else "That is no LoRA matrix"
            raise EngineboxError(f"It holds {name}. {what}. {MERGE}")
        module = match[1]
        if module not in factors:
            a, b = _pair(tensors, name[: match.end(1)], config.rank_of(module))
            factors[module] = Factors(a, b * np.float32(config.scale_of(module)))
    if not factors:
        raise _damaged(file, "it holds no tensors")
    return factors


def _pair(tensors: Mapping[str, NDArray[np.float32]], prefix: str, rank: int) -> list[NDArray[np.float32]]:
    pair = []
    for name, rank_axis in ((f"{prefix}.lora_A.weight", 0), (f"{prefix}.lora_B.weight", 1)):
        if name not in tensors:
            raise EngineboxError(f"It lacks {name}. Download or save it again.")
        shape = tensors[name].shape
        if len(shape) != 2 or shape[rank_axis] != rank:
            raise EngineboxError(
                f"{name} has shape {list(shape)}, but {ADAPTER_CONFIG} calls for a matrix of rank {rank}. "
                "Check that the two files belong together."
            )
        if not np.isfinite(tensors[name]).all():
            raise EngineboxError(f"{name} holds NaN or infinity. Use an earlier checkpoint of the training.")
        pair.append(tensors[name])
    return pair


def _read_safetensors(file: Path) -> dict[str, NDArray[np.float32]]:
    import safetensors

    try:
        stored = safetensors.deserialize(file.read_bytes())  # as bytes, since NumPy has no bfloat16
    except (OSError, safetensors.SafetensorError) as error:
        raise _damaged(file, error) from None
    tensors = {}
    for name, entry in stored:
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise EngineboxError(
                f"{name} is of type {entry['dtype']}. Save the adapter in 16 or 32-bit floats."
            )
        values = np.frombuffer(entry["data"], _SAFETENSORS_TYPES[entry["dtype"]]).reshape(entry["shape"])
        if entry["dtype"] == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        tensors[name] = values.astype(np.float32, copy=False)
    return tensors


def _read_bin(file: Path) -> dict[str, NDArray[np.float32]]:
    try:
        import torch
    except ImportError:
        raise EngineboxError(
            f"Reading {file.name} needs torch. Install enginebox with the `torch` extra, or use safetensors."
        ) from None
    try:
        state = torch.load(file, map_location="cpu", weights_only=True)  # a pickle may not run code
        return {str(name): tensor.detach().float().numpy() for name, tensor in state.items()}
    except Exception:  # unpickling can raise nearly anything
        raise _damaged(file, "it is cut off, or is no table of plain tensors") from None


def _damaged(file: Path, reason: object) -> EngineboxError:
    return EngineboxError(f"Cannot read {file}: {reason}. Download it again (with git, run `git lfs pull`).")
