"""The process that compiles the kernels and drives TensorRT's builder. See engine_build.py."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec

from ..runtime.bundle import PLAN, VISION_GRAPH, VISION_PLAN
from ..runtime.cache import recall, remember
from ..runtime.manifest import EngineInfo
from ..trt_plugins import bindings
from ..trt_plugins.errors import GpuError
from ..trt_plugins.interface import KERNEL_INTERFACE_VERSION
from .engine_build import BuildOrder, BuildOutcome
from .engine_kernels import write_engine_kernels
from .engine_profiles import MAX_SEQUENCES, MAX_TOKENS, Profile, decoder_profiles, vision_profile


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
    write_engine_kernels(order)
    write_plan(trt, order)
    return EngineInfo(trt.__version__, order.gpu_arch, KERNEL_INTERFACE_VERSION, MAX_TOKENS, MAX_SEQUENCES)


def write_plan(trt: Any, order: BuildOrder) -> None:
    """The decoder's, and the vision tower's if there is one."""
    folder, vision = Path(order.folder), order.manifest.vision
    (folder / PLAN).write_bytes(_plan(trt, order, Path(order.graph), decoder_profiles(order.manifest)))
    if vision:
        graph = Path(order.graph).with_name(VISION_GRAPH)
        (folder / VISION_PLAN).write_bytes(_plan(trt, order, graph, [vision_profile(vision)]))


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
