"""Drives the real TensorRT-RTX builder in a process of its own, which serves many graphs."""

import contextlib
import math
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import onnx

from enginebox.export.targets.build import BuildOrder, builder_environment
from enginebox.export.targets.build_worker import write_plan
from enginebox.runtime.bundle.manifest import RECURRENT_CACHE, CacheSpec, Geometry
from enginebox.trt_plugins import bindings, plugin

_made = []


@contextlib.contextmanager
def builder(scratch):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, builder_environment("tensorrt-rtx", scratch)):
            process.submit(int).result()  # starts it
        yield lambda *arguments: process.submit(_build, *arguments).result()


def _build(graph, gpu_arch, whole_inputs=False):
    """Writes model.plan beside the graph. Returns the attributes with which TensorRT made each plugin."""
    inputs = [each.name for each in onnx.load(graph, load_external_data=False).graph.input]
    cache = (CacheSpec(RECURRENT_CACHE, state_size=1),) if "state_slots" in inputs else None
    manifest = SimpleNamespace(
        target="tensorrt-rtx",
        vision=None,
        lora="adapter_ids" in inputs,
        tensor_parallel_size=1,
        geometry=Geometry(1, 1, 1, 1, 1, max_positions=256, cache=cache, whole_inputs=whole_inputs),
    )
    _made.clear()
    with mock.patch.object(plugin, "OPERATIONS", list(map(_watched, plugin.OPERATIONS))):
        write_plan(
            bindings.import_tensorrt("tensorrt-rtx"),
            BuildOrder(str(graph), str(graph.parent), manifest, gpu_arch),
        )
    return _made


def _watched(operation):
    class Watched(operation.attributes):
        def __init__(self, **values):
            super().__init__(**values)
            _made.append(values)

    return operation._replace(attributes=Watched)


class Kernel(NamedTuple):
    name: str
    inputs: list
    outputs: list
    """Each is a type and a shape. A size that depends on the step is None."""
    is_generated: bool
    sums_in_float32: bool


def kernels(plan):
    """A plan spells its program out, in lines of `kind={ key=value ... }`."""
    found = []
    # Tensors are named afresh for each profile, and for each stretch between two plugins.
    for program in plan.read_bytes().decode("latin-1").split("\ndescriptors {")[1:]:
        tensors = {}
        for dims, name, kind in re.findall(
            r'tensor=\{.* dims=\{(.*?)\}.* name="(.*?)".* type=(\w+)', program
        ):
            tensors[name] = kind, [int(size) if size.isdigit() else None for size in dims.split()]
        launches = r'\n  (function|runtime_function|runtime_fusion|fully_connected)=\{ name="?([^\s"]+)(.*)'
        for kind, name, rest in re.findall(launches, program):
            inputs, outputs = (
                [tensors[each] for each in re.findall(r'"(.*?)"', listed) if each in tensors]
                for listed in (
                    re.search(rf" {side}(?:_args)?=\{{(.*?)\}} ", rest)[1] for side in ("input", "output")
                )
            )
            is_generated = kind != "fully_connected"
            found.append(
                Kernel(
                    name.removeprefix("__myl_"), inputs, outputs, is_generated, "accumulation_type=2" in rest
                )
            )
    assert found
    return found


def weight_rewrites(plan):
    """The kernels that write a matrix whose size has nothing to do with the step's: a weight, widened or copied."""
    return {
        kernel.name
        for kernel in kernels(plan)
        if any(len(shape) > 1 and None not in shape and math.prod(shape) > 256 for _, shape in kernel.outputs)
    }


def product_types(plan):
    """What TensorRT's own matrix products multiply. Only for float16 is the type of the sums a choice."""
    types = set()
    for kernel in kernels(plan):
        if not kernel.is_generated:
            kind = kernel.inputs[1][0]
            types.add("half summed in float32" if kind == "half" and kernel.sums_in_float32 else kind)
    return types
