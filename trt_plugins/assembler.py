"""Turns one Triton kernel into a cubin that fits an architecture. No GPU is needed."""

from __future__ import annotations

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from .cubins import HIDDEN_PARAMETERS
from .errors import GpuError
from .interface import SHARED_MEMORY_BYTES, KernelRecord

TRITON_TYPES = {"float16": "fp16", "bfloat16": "bf16", "fp8": "fp8e4nv"}
# Of sm100 and sm103. A kernel that asks for more still compiles.
_TENSOR_MEMORY_COLUMNS = 512
_THREAD_REGISTERS = 255
_MULTIPROCESSOR_REGISTERS = 1 << 16


class Tiling(NamedTuple):
    constants: dict[str, int]
    warps: int
    stages: int = 1
    fuses: bool = True
    """Whether a product and a sum may share one rounding."""


class Compiled(NamedTuple):
    record: KernelRecord
    cubin: bytes
    ptx: str
    tensor_memory_columns: int
    spilled_bytes: int


def compile_fitting(
    function: Any, types: dict[str, str], constants: dict[str, int], tilings: list[Tiling], gpu_arch: str
) -> Compiled:
    """With the first tiling that fits in registers and shared memory, or else the one that spills least.

    `types` has the Triton type of each parameter. Those named in capitals are constants, and take their values
    from the tiling or from `constants`.
    """
    spilling = []
    for tiling in tilings:
        # Left to itself, ptxas may spill a little to fit more programs on a multiprocessor.
        for registers in (None, min(_THREAD_REGISTERS, _MULTIPROCESSOR_REGISTERS // (32 * tiling.warps))):
            compiled = _compile(
                function, types, {**constants, **tiling.constants}, tiling, gpu_arch, registers
            )
            fits = compiled.record.shared_bytes <= SHARED_MEMORY_BYTES[gpu_arch]
            if not fits or compiled.tensor_memory_columns > _TENSOR_MEMORY_COLUMNS:
                break
            if not compiled.spilled_bytes:
                return compiled
            spilling.append(compiled)
    if not spilling:
        raise GpuError(
            f"The {function.__name__} kernel does not fit in the shared memory of {gpu_arch}. Use --target cpu."
        )
    return min(spilling, key=lambda compiled: compiled.spilled_bytes)


def _compile(
    function: Any,
    types: dict[str, str],
    constants: dict[str, int],
    tiling: Tiling,
    gpu_arch: str,
    registers: int | None,
) -> Compiled:
    names = function.arg_names
    used = {name: constants[name] for name in names if name.isupper()}
    parameters = {name: types[name] for name in names if name not in used}
    pointers = [name for name, kind in parameters.items() if kind.startswith("*")]
    aligned = {(names.index(name),): [["tt.divisibility", 16]] for name in pointers}
    signature = {name: "constexpr" if name in used else types[name] for name in names}
    kernel = triton.compile(
        ASTSource(function, signature, used, aligned),
        target=GPUTarget("cuda", int(gpu_arch[2:]), 32),
        options={
            "num_warps": tiling.warps,
            "num_stages": tiling.stages,
            "enable_fp_fusion": tiling.fuses,
            "maxnreg": registers,
        },
    )
    metadata, ptx = kernel.metadata, kernel.asm["ptx"]
    expected = [64 if name in pointers else int(kind[-2:]) for name, kind in parameters.items()]
    expected += [64] * HIDDEN_PARAMETERS
    if parameter_bits(ptx) != expected or metadata.global_scratch_size or metadata.profile_scratch_size:
        raise GpuError(
            f"Triton {triton.__version__} passes kernel arguments in an unknown way. Install Triton 3.9."
        )
    return Compiled(
        KernelRecord(metadata.name, metadata.num_warps, metadata.shared, parameters, used),
        kernel.asm["cubin"],
        ptx,
        metadata.tmem_size or 0,
        _stack_bytes(kernel.asm["cubin"]),
    )


def parameter_bits(ptx: str) -> list[int]:
    declaration = ptx[ptx.index(".entry") :].split(")", 1)[0]
    return [int(bits) for bits in re.findall(r"\.param \.[a-z](\d+)", declaration)]


def _stack_bytes(cubin: bytes) -> int:
    """A Triton kernel has a stack only for the registers that it spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return max(int(size) for size in re.findall(r"STACK:(\d+)", usage))
