"""Collects ONNX nodes, and writes weights to disk as they arrive."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ..tensors import Array

DOMAIN = "enginebox"
TENSORRT_DOMAIN = "trt"

# The newest versions that onnxruntime 1.19 can load, which is its last release for Python 3.8.
_OPSET_AND_IR = 21, 10
_OPSET_AND_IR_WITH_FP4 = 23, 11
# Whole pages, so that ONNX Runtime maps a weight instead of copying it.
_ALIGNMENT = 4096


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class OnnxWriter:
    """Methods take and return the names of values in the graph."""

    def __init__(self, weights_file: BinaryIO) -> None:
        self._file = weights_file
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        self._initializers: dict[str, TensorProto] = {}
        self._opset, self._ir_version = _OPSET_AND_IR

    @property
    def weights_path(self) -> Path:
        return Path(self._file.name)

    def allow_fp4(self) -> None:
        self._opset, self._ir_version = _OPSET_AND_IR_WITH_FP4

    def __contains__(self, name: str) -> bool:
        return name in self._initializers

    def input(self, name: str, dtype: Any, shape: Sequence[str | int]) -> str:
        """May be called again by each node that reads it."""
        self._inputs[name] = helper.make_tensor_value_info(name, element_type(dtype), shape)
        return name

    def op(self, op_type: str, *inputs: str | None, domain: str = "", **attributes: Any) -> str:
        """None stands for an optional input that is left out."""
        name = f"{op_type}_{len(self._nodes)}"
        names = [value or "" for value in inputs]
        while not names[-1]:
            names.pop()
        self._nodes.append(helper.make_node(op_type, names, [name], name=name, domain=domain, **attributes))
        return name

    def op_with_outputs(self, count: int, op_type: str, *inputs: str | None, **attributes: Any) -> list[str]:
        first = self.op(op_type, *inputs, **attributes)
        outputs = self._nodes[-1].output
        outputs.extend(f"{first}_{index}" for index in range(1, count))
        return list(outputs)

    def columns(self, matrix: str, start: int, end: int, axis: int = 1) -> str:
        bounds = [self.constant([value], np.int64) for value in (start, end, axis)]
        return self.op("Slice", matrix, *bounds)

    def reshape(self, value: str, *shape: int) -> str:
        return self.op("Reshape", value, self.constant(shape, np.int64))

    def cast(self, value: str, dtype: Any) -> str:
        return self.op("Cast", value, to=element_type(dtype))

    def constant(self, value: Any, dtype: Any) -> str:
        """A small tensor, kept inside the graph."""
        name = f"constant_{len(self._initializers)}"
        self._initializers[name] = numpy_helper.from_array(np.array(value, dtype), name)
        return name

    def weight(self, name: str, values: Array) -> str:
        return self.weight_in_pieces(name, element_type(values.dtype), values.shape, [values])

    def weight_in_pieces(
        self, name: str, data_type: int, shape: Sequence[int] | None, pieces: Iterable[Array]
    ) -> str:
        """With no shape, it is a vector of bytes. A name that is already stored is not written again."""
        if name in self:
            return name
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset = self._file.tell()
        for piece in pieces:
            self._file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)

        dims = [self._file.tell() - offset] if shape is None else shape
        tensor = TensorProto(name=name, data_type=data_type, dims=dims, data_location=TensorProto.EXTERNAL)
        for key, value in (
            ("location", self.weights_path.name),
            ("offset", offset),
            ("length", self._file.tell() - offset),
        ):
            tensor.external_data.add(key=key, value=str(value))
        self._initializers[name] = tensor
        return name

    def save(self, path: Path, output_name: str, output_shape: Sequence[str | int]) -> None:
        """The last node's result becomes the graph's one output."""
        self._nodes[-1].output[0] = output_name
        output = helper.make_tensor_value_info(output_name, TensorProto.FLOAT, output_shape)
        graph = helper.make_graph(
            self._nodes, path.stem, list(self._inputs.values()), [output], list(self._initializers.values())
        )
        domains = sorted({node.domain for node in self._nodes} | {""})
        opsets = [helper.make_opsetid(domain, 1 if domain else self._opset) for domain in domains]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=self._ir_version, producer_name="enginebox"
        )
        path.write_bytes(model.SerializeToString())
