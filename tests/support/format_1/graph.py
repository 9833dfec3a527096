"""An ONNX graph and its file of weights, with the nodes that are alike on both backends."""

import dataclasses

import numpy as np
import onnx
from onnx import helper, numpy_helper

PAGE_BYTES = 4096


@dataclasses.dataclass
class Norm:
    kind: str
    epsilon: float
    weight: np.ndarray
    bias: np.ndarray | None = None


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """Methods return the name of the value that they make. None stands for an input that is left out."""

    def __init__(self, path, dtype):
        self.path = path
        self.dtype = dtype  # of the activations
        self.opset, self.ir_version = 21, 10
        self._nodes, self._inputs, self._tensors = [], {}, []
        self._weights = bytearray()

    def input(self, name, dtype, *shape):
        self._inputs[name] = helper.make_tensor_value_info(name, onnx_type(dtype), shape)
        return name

    def op(self, kind, *inputs, domain="", **attributes):
        name = f"{kind}_{len(self._nodes)}"
        names = [each or "" for each in inputs]
        while names[-1] == "":
            names.pop()
        self._nodes.append(helper.make_node(kind, names, [name], name, domain=domain, **attributes))
        return name

    def constant(self, value, dtype=np.int64):
        """Stored in the graph's own file."""
        self._tensors.append(numpy_helper.from_array(np.array(value, dtype), f"t{len(self._tensors)}"))
        return self._tensors[-1].name

    def weight(self, values):
        """Stored in the file of weights, from the start of a page."""
        if values is None:
            return None
        tensor = numpy_helper.from_array(np.ascontiguousarray(values), f"t{len(self._tensors)}")
        self._weights += bytes(-len(self._weights) % PAGE_BYTES)
        location = self.path.with_suffix(".weights").name
        onnx.external_data_helper.set_external_data(
            tensor, location, len(self._weights), len(tensor.raw_data)
        )
        self._weights += tensor.raw_data
        tensor.ClearField("raw_data")
        self._tensors.append(tensor)
        return tensor.name

    def reshape(self, x, *shape):
        return self.op("Reshape", x, self.constant(shape))

    def columns(self, x, start, end, axis=1):
        return self.op("Slice", x, self.constant([start]), self.constant([end]), self.constant([axis]))

    def to_float32(self, x):
        return x if self.dtype == np.float32 else self.op("Cast", x, to=onnx.TensorProto.FLOAT)

    def from_float32(self, x):
        return x if self.dtype == np.float32 else self.op("Cast", x, to=onnx_type(self.dtype))

    def normalise(self, x, norm):
        op, x, weight = self.op, self.to_float32(x), self.weight(norm.weight)
        if norm.kind == "layer":
            bias = self.weight(norm.bias)
            return self.from_float32(op("LayerNormalization", x, weight, bias, axis=-1, epsilon=norm.epsilon))
        mean_square = op("ReduceMean", op("Mul", x, x), self.constant([-1]), keepdims=1)
        root = op("Sqrt", op("Add", mean_square, self.constant(norm.epsilon, np.float32)))
        return self.from_float32(op("Mul", op("Div", x, root), weight))

    def save(self, output, width):
        """The last node's result is the output."""
        self._nodes[-1].output[0] = output
        declared = helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, ["rows", width])
        inputs = list(self._inputs.values())
        graph = helper.make_graph(self._nodes, self.path.stem, inputs, [declared], self._tensors)
        domains = sorted({node.domain for node in self._nodes} | {""})
        opsets = [helper.make_opsetid(domain, 1 if domain else self.opset) for domain in domains]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=self.ir_version)
        self.path.write_bytes(model.SerializeToString())
        self.path.with_suffix(".weights").write_bytes(self._weights)
