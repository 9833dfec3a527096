"""Has a TensorRT engine built, in a process of its own.

TensorRT aborts on some faults instead of raising, and holds copies of the weights in host memory.
A child turns the first into a message and gives the memory back.
"""

from __future__ import annotations

import importlib.util
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import msgspec

from ...runtime.bundle.bundle import GRAPH, rank_paths
from ...runtime.bundle.manifest import EngineInfo, Manifest
from ...runtime.errors import EngineboxError
from ...runtime.util.child import python_command
from ...runtime.util.progress import progress_bar
from ...trt_plugins import bindings, extras, probe
from ...trt_plugins.errors import GpuError
from ...trt_plugins.interface import SHARED_MEMORY_BYTES
from ..options import spelled_arch

_LOG_TAIL_CHARS = 1500


class BuildOrder(msgspec.Struct):
    graph: str
    folder: str
    manifest: Manifest
    gpu_arch: str
    rank: int = 0


class BuildOutcome(msgspec.Struct):
    engine: EngineInfo | None = None
    error: str = ""


def resolve_gpu_arch(target: str, asked: str | None) -> str:
    """The architecture to build for. Checks, before any long work, that it can be done here."""
    try:
        gpu = _gpu_to_build_for(target, asked)
        arch = gpu.arch if gpu else spelled_arch(asked or "")
        _check_architecture(target, arch)
        _check_packages(target, gpu)
    except GpuError as error:
        raise EngineboxError(str(error)) from None
    return arch


def _gpu_to_build_for(target: str, asked: str | None) -> probe.GpuInfo | None:
    """None if the engine may be for another machine, so that this one's driver does not matter."""
    if target == "tensorrt-rtx":
        if asked:
            return None
        return probe.require_gpu("Finding the architecture", "Name one, as in --gpu-arch sm89.")
    way_out = "TensorRT-RTX builds without one: --target tensorrt-rtx --gpu-arch sm89."
    gpu = probe.require_gpu("Building with mainline TensorRT", way_out)
    if asked and spelled_arch(asked) != gpu.arch:
        raise GpuError(
            f"Mainline TensorRT builds for the GPU at hand, {gpu.arch}, not for --gpu-arch {asked}."
        )
    return gpu


def _check_architecture(target: str, arch: str) -> None:
    supported = bindings.RTX_ARCHITECTURES if target == "tensorrt-rtx" else tuple(SHARED_MEMORY_BYTES)
    if arch not in supported:
        other = " Build for it with --target tensorrt." if arch in SHARED_MEMORY_BYTES else ""
        raise GpuError(f"For {target}, --gpu-arch must be one of {', '.join(supported)}, not {arch}.{other}")


def _check_packages(target: str, gpu: probe.GpuInfo | None) -> None:
    for module in (bindings.MODULES[target], "triton", "cuda", "onnx"):
        if importlib.util.find_spec(module) is None:
            raise GpuError(f"Building an engine needs the {module} package. {extras.install_hint(target)}")
    extras.cuda_major(target)  # refuses a mix of wheels
    if gpu:
        extras.check_driver_runs(target, gpu)


def build_engine(source: Path, folder: Path, manifest: Manifest, gpu_arch: str) -> Manifest:
    """Write the plans and kernels for the graphs in `source` into `folder`. Returns the manifest for them."""
    graphs = rank_paths(source, GRAPH, manifest.tensor_parallel_size)
    # One after another, so that host memory holds only one rank's weights.
    engines = [
        _build_in_child(BuildOrder(str(graph), str(folder), manifest.for_rank(rank), gpu_arch, rank))
        for rank, graph in enumerate(graphs)
    ]
    return msgspec.structs.replace(manifest, engine=engines[0])


def _build_in_child(order: BuildOrder) -> EngineInfo:
    ranks = order.manifest.tensor_parallel_size
    title = "Building the TensorRT engine" + (f" {order.rank + 1} of {ranks}" if ranks > 1 else "")
    with tempfile.TemporaryDirectory() as scratch_name:
        scratch = Path(scratch_name)
        order_file, outcome_file, log_file = scratch / "order.json", scratch / "outcome.json", scratch / "log"
        order_file.write_bytes(msgspec.json.encode(order))
        command = python_command(f"{__package__}.build_worker", str(order_file), str(outcome_file))
        status = _run_showing_time(
            title, command, builder_environment(order.manifest.target, scratch), log_file
        )
        if not outcome_file.exists():
            raise EngineboxError(_crash_message(status, log_file.read_text(errors="replace")))
        outcome = msgspec.json.decode(outcome_file.read_bytes(), type=BuildOutcome)
    if outcome.engine is None:
        raise EngineboxError(outcome.error)
    return outcome.engine


def builder_environment(target: str, scratch: Path) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if extras.cuda_major(target) == 12:
        environment |= cuda_12_assembler()
    libraries = importlib.util.find_spec("tensorrt_rtx_libs") if target == "tensorrt-rtx" else None
    if libraries and libraries.origin:
        # On meeting a plugin, the RTX parser opens this name, which its wheel does not ship.
        (scratch / "libtensorrt_rtx.so").symlink_to(Path(libraries.origin).with_name("libtensorrt_rtx.so.1"))
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(
            filter(None, [str(scratch), os.getenv("LD_LIBRARY_PATH")])
        )
    return environment


def cuda_12_assembler() -> dict[str, str]:
    """Variables that have Triton assemble with the ptxas 12.9 that it ships, for every architecture.

    From sm90 on it would take its CUDA 13 one, whose cubins need driver 580. Triton keys its cache by the version.
    """
    triton = importlib.util.find_spec("triton")
    assert triton and triton.origin
    ptxas = str(Path(triton.origin).parent / "backends/nvidia/bin/ptxas")
    return {"TRITON_PTXAS_PATH": ptxas, "TRITON_PTXAS_BLACKWELL_PATH": ptxas}


def _run_showing_time(title: str, command: list[str], environment: dict[str, str], log_file: Path) -> int:
    with (
        log_file.open("wb") as log,
        progress_bar(title, None, unit="s") as bar,
        subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log) as child,
    ):
        try:
            while child.poll() is None:
                time.sleep(0.1)
                bar.update()
            return child.returncode
        finally:
            child.kill()


def _crash_message(status: int, log: str) -> str:
    if status == -signal.SIGKILL:
        return (
            "The engine build was killed, most likely for lack of host memory. Stop other programs, or add "
            "swap. `enginebox inspect` says how much it needs."
        )
    said = log.strip()[-_LOG_TAIL_CHARS:]
    return f"The engine build crashed with status {status}. `enginebox doctor` checks the setup. It said:\n{said}"
