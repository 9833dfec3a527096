"""The process that compiles the kernels and drives TensorRT's builder. See engine_build.py."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec
import onnx

from ..runtime.bundle import KERNELS, PLAN, VISION_GRAPH, VISION_PLAN
from ..runtime.cache import recall, remember
from ..runtime.manifest import BLOCK_SIZE, EngineInfo, Manifest, blocks_for
from ..runtime.step import PICTURE_ROWS_NAME, input_shapes, vision_input_shapes
from ..trt_plugins import bindings
from ..trt_plugins.errors import GpuError
from ..trt_plugins.interface import (
    KERNEL_INTERFACE_VERSION,
    PLUGIN_NAME,
    KernelShape,
    LayerAttributes,
    supports_fp4,
    supports_fp8,
)
from .engine_build import BuildOrder, BuildOutcome

Profile = list[dict[str, tuple[int, ...]]]
"""The inputs' shapes at least, typically and at most."""

MAX_TOKENS = 8192
MAX_SEQUENCES = 1024

# (tokens, sequences) at least, typically and at most. The backend knows them by their place in this list.
_PROFILES = (
    ((1, 1), (32, 32), (MAX_SEQUENCES, MAX_SEQUENCES)),  # decode
    ((1, 1), (2048, 64), (MAX_TOKENS, MAX_SEQUENCES)),  # mixed
)


def main(order_file: str, outcome_file: str) -> None:
    order = msgspec.json.decode(Path(order_file).read_bytes(), type=BuildOrder)
    try:
        outcome = BuildOutcome(_build(order))
    except GpuError as error:
        outcome = BuildOutcome(error=str(error))
    except OSError as error:
        outcome = BuildOutcome(error=f"Cannot write the engine: {error}. Check that the disk has room.")
    except Exception as error:  # from Triton or a plugin callback; the parent shows no traceback
        outcome = BuildOutcome(error=f"The engine build failed: {type(error).__name__}: {error}")
    Path(outcome_file).write_bytes(msgspec.json.encode(outcome))


def _build(order: BuildOrder) -> EngineInfo:
    target = order.manifest.target
    trt = bindings.import_tensorrt(target)
    bindings.require("cuda.bindings.driver", target)
    from ..trt_plugins.compiler import write_kernels

    graph = onnx.load(order.graph, load_external_data=False).graph
    _check_weight_types(graph, order)
    write_kernels(_kernel_shape(graph, order.manifest.dtype), order.gpu_arch, Path(order.folder) / KERNELS)
    write_plan(trt, order)
    return EngineInfo(trt.__version__, order.gpu_arch, KERNEL_INTERFACE_VERSION, MAX_TOKENS, MAX_SEQUENCES)


def _check_weight_types(graph: onnx.GraphProto, order: BuildOrder) -> None:
    """A graph that was written for a newer GPU may hold types that this one lacks."""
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


def _kernel_shape(graph: onnx.GraphProto, dtype: str) -> KernelShape:
    """Read off the graph, so that a bundle alone is enough to rebuild its engine."""
    layers = [
        msgspec.convert(
            {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}, LayerAttributes
        )
        for node in graph.node
        if node.op_type == PLUGIN_NAME
    ]
    if len({(layer.rotary_dim, layer.soft_cap > 0) for layer in layers}) > 1:
        raise GpuError(
            "The GPU kernels need the same rotary size and use of a soft cap in every layer. Use --target cpu."
        )
    if any(layer.scale <= 0 for layer in layers):
        raise GpuError("The GPU kernels need a positive attention scale. Use --target cpu.")
    first = layers[0]
    return KernelShape(
        dtype=dtype,
        block_size=BLOCK_SIZE,
        num_heads=first.num_heads,
        num_kv_heads=first.num_kv_heads,
        head_dim=first.head_dim,
        rotary_dim=first.rotary_dim,
        alibi=bool(first.alibi),
        windowed=any(layer.window for layer in layers),
        soft_capped=first.soft_cap > 0,
    )


def write_plan(trt: Any, order: BuildOrder) -> None:
    """The decoder's, and the vision tower's if there is one."""
    folder, vision = Path(order.folder), order.manifest.vision
    (folder / PLAN).write_bytes(_plan(trt, order, Path(order.graph), _decoder_profiles(order.manifest)))
    if vision:
        profile = [
            vision_input_shapes(vision, rows) for rows in (1, -(-vision.max_rows // 2), vision.max_rows)
        ]
        graph = Path(order.graph).with_name(VISION_GRAPH)
        (folder / VISION_PLAN).write_bytes(_plan(trt, order, graph, [profile]))


def _decoder_profiles(manifest: Manifest) -> list[Profile]:
    widest_table = blocks_for(manifest.geometry.max_positions)
    profiles = []
    for sizes, picture_rows in zip(_PROFILES, (1, MAX_TOKENS), strict=True):
        profile = [
            input_shapes(tokens, sequences, width, rows=sequences)
            for (tokens, sequences), width in zip(sizes, (1, widest_table, widest_table), strict=True)
        ]
        if manifest.vision:
            for shapes, rows in zip(profile, (1, 1, picture_rows), strict=True):
                shapes[PICTURE_ROWS_NAME] = rows, manifest.vision.hidden_size
        profiles.append(profile)
    return profiles


def _plan(trt: Any, order: BuildOrder, graph: Path, profiles: list[Profile]) -> Any:
    from ..trt_plugins.checks import checker_for

    check = checker_for(trt)
    builder = check(trt.Builder(check.logger), "start its builder")
    network = check(
        builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)), "make a network"
    )
    parser = trt.OnnxParser(network, check.logger)
    if not parser.parse_from_file(str(graph)):
        check.plugins.raise_failure()
        reasons = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise GpuError(f"TensorRT cannot read {graph}: {reasons}")

    config = check(builder.create_builder_config(), "make a builder configuration")
    config.max_aux_streams = 0  # all layers share one scratch buffer, so they must run in order
    _add_profiles(builder, config, profiles)
    if order.manifest.target == "tensorrt-rtx":
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or its work cannot be captured in a graph
        config.num_compute_capabilities = 1
        capability = getattr(trt.ComputeCapability, order.gpu_arch.upper())
        check(config.set_compute_capability(capability, 0), f"target {order.gpu_arch}")
        plan = check(builder.build_serialized_network(network, config), "build the engine")
    else:
        # Only mainline times its kernels while building; RTX compiles them when the engine is loaded.
        cache_name = f"timings/{trt.__version__}-{order.gpu_arch}"
        timings = _attach_timing_cache(config, recall(cache_name), check)
        plan = check(builder.build_serialized_network(network, config), "build the engine")
        remember(cache_name, timings.serialize())
    return plan


def _add_profiles(builder: Any, config: Any, profiles: list[Profile]) -> None:
    for least, typical, most in profiles:
        profile = builder.create_optimization_profile()
        for name in least:
            profile.set_shape(name, least[name], typical[name], most[name])
        if config.add_optimization_profile(profile) < 0:
            raise GpuError("TensorRT refused an optimisation profile.")


def _attach_timing_cache(config: Any, stored: bytes, check: Any) -> Any:
    timings = config.create_timing_cache(stored)
    if timings is None or not config.set_timing_cache(timings, False):
        # Damaged, or from another card of the same architecture.
        timings = check(config.create_timing_cache(b""), "make a timing cache")
        check(config.set_timing_cache(timings, False), "use a timing cache")
    return timings
