"""Drives the real TensorRT-RTX builder in a process of its own, which serves many graphs."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from unittest import mock

from enginebox.export.engine_build import BuildOrder, builder_environment
from enginebox.export.engine_builder import write_plan
from enginebox.trt_plugins import bindings, plugin


@contextlib.contextmanager
def builder(scratch):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, builder_environment("tensorrt-rtx", scratch)):
            process.submit(int).result()  # starts it
        yield lambda graph, gpu_arch: process.submit(_build, graph, gpu_arch).result()


def _build(graph, gpu_arch):
    """Writes model.plan beside the graph. Returns the attributes with which TensorRT made each plugin."""
    manifest = SimpleNamespace(
        target="tensorrt-rtx", vision=None, geometry=SimpleNamespace(max_positions=256)
    )
    with mock.patch.object(plugin, "LayerAttributes", wraps=plugin.LayerAttributes) as made:
        write_plan(
            bindings.import_tensorrt("tensorrt-rtx"),
            BuildOrder(str(graph), str(graph.parent), manifest, gpu_arch),
        )
    return [call.kwargs for call in made.call_args_list]
