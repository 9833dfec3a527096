"""The process that compiles the kernels and drives TensorRT's builder. See build.py."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec

from ...runtime.bundle.bundle import PLAN, VISION_GRAPH, VISION_PLAN, rank_file
from ...runtime.bundle.disk_cache import recall, remember
from ...runtime.bundle.manifest import EngineInfo
from ...trt_plugins import bindings, extras
from ...trt_plugins.errors import GpuError
from ...trt_plugins.interface import KERNEL_INTERFACE_VERSION, supports_fp4, supports_fp8
from ...trt_plugins.profiles import MAX_SEQUENCES, MAX_TOKENS
from .build import BuildOrder, BuildOutcome
from .kernels import write_engine_kernels
from .profiles import Profile, decoder_profiles, vision_profile

_DUAL_GEMM_KNOB = "peep:match_dual_gemm"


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
    if order.rank == 0:  # for all ranks
        write_engine_kernels(order)
    write_plan(trt, order)
    return EngineInfo(
        tensorrt_version=trt.__version__,
        gpu_arch=order.gpu_arch,
        plugin_version=KERNEL_INTERFACE_VERSION,
        max_tokens=MAX_TOKENS,
        max_sequences=MAX_SEQUENCES,
        cuda_major=extras.cuda_major(target),
    )


def write_plan(trt: Any, order: BuildOrder) -> None:
    """The decoder's, and the vision tower's if there is one."""
    folder, vision = Path(order.folder), order.manifest.vision
    plan = folder / rank_file(PLAN, order.rank, order.manifest.tensor_parallel_size)
    _build_plan(trt, order, Path(order.graph), decoder_profiles(order.manifest), plan)
    if vision:
        graph = Path(order.graph).with_name(VISION_GRAPH)
        _build_plan(trt, order, graph, [vision_profile(vision)], folder / VISION_PLAN)


def _build_plan(trt: Any, order: BuildOrder, graph: Path, profiles: list[Profile], plan: Path) -> None:
    from ...trt_plugins.checks import checker_for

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
        check(_build_into(plan, trt, builder, network, config), "build the engine")
    else:
        _avoid_dual_gemm(config, order)
        # Only mainline times its kernels while building; RTX compiles them when the engine is loaded.
        cache_name = f"timings/{trt.__version__}-{order.gpu_arch}-cu{extras.cuda_major('tensorrt')}"
        timings = _attach_timing_cache(config, recall(cache_name), check)
        check(_build_into(plan, trt, builder, network, config), "build the engine")
        remember(cache_name, timings.serialize())


def _build_into(plan: Path, trt: Any, builder: Any, network: Any, config: Any) -> bool:
    """As a stream, which saves a copy of the weights in host memory."""
    failures: list[OSError] = []

    class Writer(trt.IStreamWriter):  # type: ignore[misc]
        def write(self, data: bytes) -> int:
            try:
                return file.write(data)
            except OSError as error:  # TensorRT would swallow it
                failures.append(error)
                return -1

    with plan.open("wb") as file:
        is_built = builder.build_serialized_network_to_stream(network, config, Writer())
    if failures:
        raise failures[0]
    return is_built


def _avoid_dual_gemm(config: Any, order: BuildOrder) -> None:
    """Keeps two products of one input, such as gate and up, out of one fused kernel.

    NVIDIA's TensorRT-Edge-LLM does so with TensorRT 11 from sm100 on. The kernel is also reported not to compile
    for FP8 with one scale to a tensor. TensorRT refuses a knob that it does not list, and RTX lists none.
    """
    may_have_fp8 = supports_fp8(order.gpu_arch) and order.manifest.quantization
    is_at_risk = supports_fp4(order.gpu_arch) or may_have_fp8
    if is_at_risk and _DUAL_GEMM_KNOB in getattr(config, "all_build_routes", ""):  # 11.0 has no routes
        config.build_route = f"-{_DUAL_GEMM_KNOB}=off"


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
