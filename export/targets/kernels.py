"""Compiles the kernels that a graph's plugins will launch."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

import msgspec
import onnx

from ...runtime.bundle.bundle import GRAPH, KERNELS, VISION_GRAPH, experts_beside, rank_paths
from ...runtime.bundle.manifest import BLOCK_SIZE
from ...trt_plugins.errors import GpuError
from ...trt_plugins.expert_weights import read_index
from ...trt_plugins.interface import (
    DELTA_NET_PLUGIN_NAME,
    PLUGIN_NAME,
    PRODUCT_PLUGIN_NAME,
    DeltaNetAttributes,
    KernelShape,
    LayerAttributes,
    ProductAttributes,
    supports_fp4,
    supports_fp8,
)
from .build import BuildOrder

Attributes = TypeVar("Attributes")


def write_engine_kernels(order: BuildOrder) -> None:
    from ...trt_plugins.compiler import write_kernels
    from ...trt_plugins.delta_net_compiler import compile_delta_nets
    from ...trt_plugins.expert_compiler import compile_experts
    from ...trt_plugins.product_compiler import compile_products

    files = rank_paths(Path(order.graph).parent, GRAPH, order.manifest.tensor_parallel_size)
    if order.manifest.vision:
        files.append(files[0].with_name(VISION_GRAPH))
    graphs = [onnx.load(file, load_external_data=False).graph for file in files]
    products = []
    for graph in graphs:
        _check_weight_types(graph, order)
        products += _plugin_attributes(graph, PRODUCT_PLUGIN_NAME, ProductAttributes)
    (shape, *other_shapes), arch = _kernel_shapes(graphs[0], order.manifest.dtype), order.gpu_arch
    delta_nets = _plugin_attributes(graphs[0], DELTA_NET_PLUGIN_NAME, DeltaNetAttributes)
    experts = [layer for file in map(experts_beside, files) if file.exists() for layer in read_index(file)]
    others = compile_products(products, arch) | compile_experts(experts, arch)
    others |= compile_delta_nets(delta_nets, order.manifest.dtype, arch)
    write_kernels(shape, arch, Path(order.folder) / KERNELS, others=others, other_shapes=tuple(other_shapes))


def _plugin_attributes(graph: onnx.GraphProto, name: str, kind: type[Attributes]) -> list[Attributes]:
    return [
        msgspec.convert({item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}, kind)
        for node in graph.node
        if node.op_type == name
    ]


def _check_weight_types(graph: onnx.GraphProto, order: BuildOrder) -> None:
    """A graph that was written for a newer GPU may hold types that this one lacks. Our plugin's suit any."""
    stored = {weight.data_type for weight in graph.initializer}
    for name, data_type, is_supported in (
        ("FP4", onnx.TensorProto.FLOAT4E2M1, supports_fp4),
        ("FP8", onnx.TensorProto.FLOAT8E4M3FN, supports_fp8),
    ):
        if data_type in stored and not is_supported(order.gpu_arch):
            raise GpuError(
                f"The bundle's weights are {name}, which {order.gpu_arch} does not have. "
                f"Export the checkpoint {order.manifest.source.name} again for this GPU."
            )


def _kernel_shapes(graph: onnx.GraphProto, dtype: str) -> list[KernelShape]:
    """Read off the graph, so that a bundle alone is enough to rebuild its engine."""
    layers = _plugin_attributes(graph, PLUGIN_NAME, LayerAttributes)
    if any(layer.scale <= 0 for layer in layers):
        raise GpuError("The GPU kernels need a positive attention scale. Use --target cpu.")
    input_counts = [len(node.input) for node in graph.node if node.op_type == PLUGIN_NAME]
    needed = dict.fromkeys(
        KernelShape.of(layer, count > layer.sinks_input, dtype, BLOCK_SIZE)
        for layer, count in zip(layers, input_counts, strict=True)
    )
    return [shape for shape in needed if not any(other != shape and other.serves(shape) for other in needed)]
