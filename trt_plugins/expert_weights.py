"""The file that holds a model's experts, laid out as the Experts kernels read them. It needs only NumPy.

Layers follow one another, and each has one record for each expert. The file ends with a JSON list that describes the
layers, and then that list's length in eight bytes.

A record holds two matrices, `gate_up` and `down`, each as packed_weights.py describes and with a float32 bias. For
16-bit weights `codes` is [chunks, outputs, 64], and `scales` is empty. In `gate_up`, eight outputs of the gate and
eight of up take turns, because one thread of the tensor cores holds outputs that lie eight apart.
"""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO, Iterable

import numpy as np

from .interface import ProductAttributes

GATE_RUN = 8
PLAIN_CHUNK_INPUTS = 64

_LENGTH_BYTES = 8


@dataclass(frozen=True)
class ExpertMatrix:
    """How one matrix of each of a layer's experts is stored. Its sizes are multiples of 16."""

    code: str | None
    """None for weights in the type of the activations."""
    dtype: str
    outputs: int
    inputs: int
    group_size: int

    @property
    def product(self) -> ProductAttributes | None:
        if self.code is None:
            return None
        return ProductAttributes.of(self.code, self.dtype, self.outputs, self.inputs, self.group_size)

    @property
    def chunks(self) -> int:
        product = self.product
        return product.chunks if product else -(-self.inputs // PLAIN_CHUNK_INPUTS)

    @property
    def kernel_family(self) -> str:
        product = self.product
        return f"expert_{product.kernel_family}" if product else "expert_product"

    @property
    def record(self) -> np.dtype[Any]:
        product = self.product
        if product:
            codes = np.int32, (self.chunks, self.outputs, product.plane_inputs // 2)
            scale_rows = self.chunks if self.code == "fp4" else -(-self.inputs // self.group_size)
        else:
            codes = np.int32, (self.chunks, self.outputs, PLAIN_CHUNK_INPUTS // 2)
            scale_rows = 0
        return np.dtype(
            [
                ("codes", *codes),
                ("scales", np.int32, (scale_rows, self.outputs)),
                ("row_scales", np.float32, (self.outputs,)),
                ("biases", np.float32, (self.outputs,)),
            ]
        )


@dataclass(frozen=True)
class ExpertLayer:
    offset: int
    """Of its first record in the file."""
    experts: int
    top_k: int
    hidden_size: int
    gate_up: ExpertMatrix
    down: ExpertMatrix
    gathers: bool
    """Whether each record has `sources`: for each input of `gate_up`, its column of the activations, or -1 for zero."""
    activation: str
    limit: float | None = None
    alpha: float = 1.0
    """With a limit, gpt-oss's clamped SwiGLU takes the activation's place."""

    @property
    def record(self) -> np.dtype[Any]:
        sources = "sources", np.int32, (self.gate_up.inputs if self.gathers else 0,)
        return np.dtype([("gate_up", self.gate_up.record), ("down", self.down.record), sources])

    @property
    def size(self) -> int:
        return self.experts * self.record.itemsize


def write_index(file: BinaryIO, layers: Iterable[ExpertLayer]) -> None:
    text = json.dumps([asdict(layer) for layer in layers]).encode()
    file.write(text + len(text).to_bytes(_LENGTH_BYTES, "little"))


def read_index(path: Path) -> list[ExpertLayer]:
    with path.open("rb") as file:
        file.seek(-_LENGTH_BYTES, os.SEEK_END)
        length = int.from_bytes(file.read(), "little")
        file.seek(-_LENGTH_BYTES - length, os.SEEK_END)
        stored = json.loads(file.read(length))
    for layer in stored:
        for name in ("gate_up", "down"):
            layer[name] = ExpertMatrix(**layer[name])
    return [ExpertLayer(**layer) for layer in stored]
