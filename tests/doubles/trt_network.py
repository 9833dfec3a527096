"""What TensorRT's double makes of a graph: ONNX's reference evaluator, with the real plugins in between.

The standard operations run as host functions on the stream, between copies. So they keep the stream's order,
can be captured in a CUDA graph, and work on a real driver too.
"""

import contextlib
import ctypes
import itertools
import math
import traceback

import numpy as np
import onnx
from cuda.bindings import driver as cuda
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from enginebox.export.verify.reference_operators import Gemm, TRT_FP4DynamicQuantize
from enginebox.trt_plugins.driver import call

from . import trt_types as trt

ALIGNMENT = 256
_TYPES = {
    "float32": trt.DataType.FLOAT,
    "float16": trt.DataType.HALF,
    "bfloat16": trt.DataType.BF16,
    "int32": trt.DataType.INT32,
}

violations = []
"""Misuse that the real TensorRT would answer with undefined behaviour, not with an error."""


class Failure(Exception):
    """The real TensorRT would log this and return None or False."""


def calling(callback, *arguments):
    """TensorRT cannot pass on what a plugin raises."""
    try:
        return callback(*arguments)
    except BaseException:
        raise Failure("A plugin reported an error.") from None


class _PluginNode(OpRun):
    op_domain = "enginebox"

    def _run(self, *inputs, **attributes):
        raise AssertionError("the plugin runs in its place")


def describe(array, format=trt.TensorFormat.LINEAR):
    return trt.PluginTensorDesc(array.shape, _TYPES[array.dtype.name], format)


class Network:
    def __init__(self, model):
        self.model = model
        self.inputs = [value.name for value in model.graph.input]
        dimensions = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
        self.fixed_shapes = {
            name: tuple(size.dim_value for size in sizes)
            for name, sizes in dimensions.items()
            if all(size.dim_value for size in sizes)
        }
        """Of the inputs that need neither a profile nor set_input_shape."""
        self.output = model.graph.output[0].name
        self.plugin_nodes = [node for node in model.graph.node if node.domain == _PluginNode.op_domain]
        plugins = [type(name, (_PluginNode,), {}) for name in {node.op_type for node in self.plugin_nodes}]
        evaluator = ReferenceEvaluator(model, new_ops=[Gemm, TRT_FP4DynamicQuantize, *plugins])
        self.weights = evaluator.rt_inits_ | {"": None}
        # The standard operations before each plugin, and those after the last.
        self.stretches = [[]]
        for operation in evaluator.rt_nodes_:
            if isinstance(operation, _PluginNode):
                self.stretches.append([])
            else:
                self.stretches[-1].append(operation)

    def evaluate(self, stretch, values):
        with np.errstate(over="ignore", invalid="ignore"):
            for operation in self.stretches[stretch]:
                results = operation.run(*[values[name] for name in operation.input])
                values.update(zip(operation.output, results, strict=False))

    def check_dimensions(self, shapes):
        sizes = {}
        for value in self.model.graph.input:
            for dimension, size in zip(value.type.tensor_type.shape.dim, shapes[value.name], strict=True):
                if (dimension.dim_value or sizes.setdefault(dimension.dim_param, size)) != size:
                    raise Failure(f"Dimensions with the name {dimension.dim_param} must be equal.")

    def examples(self, shapes, plugins):
        """An array of the right shape and type for the inputs, the output and each plugin's tensors."""
        self.check_dimensions(shapes)
        values = self.weights | {
            value.name: np.zeros(
                shapes[value.name], onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            )
            for value in self.model.graph.input
        }
        for index, (node, plugin) in enumerate(zip(self.plugin_nodes, plugins, strict=True)):
            self.evaluate(index, values)
            inputs = [values[name] for name in node.input]
            (kind,) = calling(plugin.get_output_data_types, [describe(each).type for each in inputs])
            (shape,) = calling(
                plugin.get_output_shapes, [each.shape for each in inputs], [], trt.IExprBuilder()
            )
            dtype = next(name for name, each in _TYPES.items() if each == kind)
            values[node.output[0]] = np.zeros(shape, dtype)
        self.evaluate(-1, values)
        return {name: values[name] for name in (*self.inputs, *self._between(), self.output)}

    def layout(self, examples):
        """Offsets in the activation memory, and its size."""
        names = self._between()
        sizes = [math.ceil(examples[name].nbytes / ALIGNMENT) * ALIGNMENT for name in names]
        *offsets, size = itertools.accumulate(sizes, initial=0)
        return dict(zip(names, offsets, strict=True)), size

    def _between(self):
        names = [name for node in self.plugin_nodes for name in (*node.input, *node.output)]
        return [name for name in dict.fromkeys(names) if name not in self.inputs]


def enqueue_plugin(plugin, node, examples, addresses, stream):
    inputs, outputs = ([describe(examples[name]) for name in names] for names in (node.input, node.output))
    calling(plugin.on_shape_change, inputs, outputs)
    pointers = ([addresses[name] for name in names] for names in (node.input, node.output))
    calling(plugin.enqueue, inputs, outputs, *pointers, 0, stream)


class Execution:
    """A network made ready for one set of shapes."""

    def __init__(self, network, plugins, shapes):
        self.is_stale = False
        self._network, self._plugins = network, plugins
        self._examples = network.examples(shapes, plugins)
        self._values = {}
        self._host_functions = [self._host_function(index) for index in range(len(network.stretches))]
        self._pinned = {}
        for name, example in self._examples.items():
            address = call(cuda.cuMemHostAlloc, example.nbytes, 0)
            raw = (ctypes.c_uint8 * example.nbytes).from_address(address)
            self._pinned[name] = np.frombuffer(raw, example.dtype).reshape(example.shape)

    def free(self):
        for array in self._pinned.values():
            cuda.cuMemFreeHost(array.ctypes.data)

    def enqueue(self, bound, activations, stream):
        network = self._network
        offsets, _ = network.layout(self._examples)
        addresses = bound | {name: activations + offset for name, offset in offsets.items()}
        for index, host_function in enumerate(self._host_functions):
            for name in self._read_by(index):
                host = self._pinned[name]
                call(cuda.cuMemcpyDtoHAsync, host.ctypes.data, addresses[name], host.nbytes, stream)
            # Through ctypes: the binding's own wrapper serves one call only, and a graph makes many.
            status = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(
                ctypes.c_void_p(stream), host_function, None
            )
            if status:
                raise Failure(f"CUDA error {status}")
            for name in self._written_by(index):
                host = self._pinned[name]
                call(cuda.cuMemcpyHtoDAsync, addresses[name], host.ctypes.data, host.nbytes, stream)
            if index < len(self._plugins):
                node = network.plugin_nodes[index]
                enqueue_plugin(self._plugins[index], node, self._examples, addresses, stream)

    def _read_by(self, stretch):
        return self._network.plugin_nodes[stretch - 1].output if stretch else self._network.inputs

    def _written_by(self, stretch):
        network = self._network
        if stretch == len(network.plugin_nodes):
            return [network.output]
        return [name for name in network.plugin_nodes[stretch].input if name not in network.inputs]

    def _host_function(self, stretch):
        def run(_):
            with _recording_violations():
                assert not self.is_stale, "a graph was replayed after its context's shapes had changed"
                if stretch == 0:
                    self._values = dict(self._network.weights)
                self._values |= {name: self._pinned[name].copy() for name in self._read_by(stretch)}
                self._network.evaluate(stretch, self._values)
                for name in self._written_by(stretch):
                    self._pinned[name][...] = self._values[name]

        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(run)


@contextlib.contextmanager
def _recording_violations():
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        violations.append(error)


def node_attributes(node):
    values = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}
