"""A double of Triton's compiler, for tests of what happens around the kernels.

The driver's double interprets a kernel's source and never runs its cubin, which takes seconds to compile.
Here every kernel fits and none spills, so each gets its first tiling.
"""

import contextlib
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import triton

from . import cubin_sources


@contextlib.contextmanager
def installed():
    with (
        mock.patch.object(triton, "compile", _compile),
        mock.patch.dict(os.environ, TRITON_CUOBJDUMP_PATH=str(Path(__file__).with_name("cuobjdump"))),
    ):
        yield


def _compile(src, target, options):
    name, warps = src.fn.__name__, options["num_warps"]
    kinds = [kind for kind in src.signature.values() if kind != "constexpr"]
    kinds += ["*scratch", "*scratch"]  # Triton's own
    parameters = ",\n".join(
        f".param .u{64 if kind.startswith('*') else kind[-2:]} {name}_param_{place}"
        for place, kind in enumerate(kinds)
    )
    ptx = f".entry {name}(\n{parameters}\n)\n.reqntid {32 * warps}\n"
    source = cubin_sources.describe(src, target, ptx, shared_bytes=0)
    cubin = cubin_sources.elf_holding(repr(source).encode())
    cubin_sources.remember(cubin, source)
    metadata = SimpleNamespace(
        name=name, num_warps=warps, shared=0, tmem_size=0, global_scratch_size=0, profile_scratch_size=0
    )
    return SimpleNamespace(metadata=metadata, asm={"ptx": ptx, "cubin": cubin})
