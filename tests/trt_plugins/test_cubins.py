"""The kernels compile for every architecture, fit it, and use its fast instructions."""

import contextlib
import re
import struct
import subprocess

import pytest

pytest.importorskip("triton")

import triton
from doubles import interpreter

from enginebox.trt_plugins.compiler import compile_kernels
from enginebox.trt_plugins.cubins import Kernel
from enginebox.trt_plugins.driver import Device
from enginebox.trt_plugins.errors import GpuError
from enginebox.trt_plugins.interface import KernelShape

from support.kernels import CASES

LLAMA_3_8B = KernelShape("bfloat16", 16, num_heads=32, num_kv_heads=8, head_dim=128, rotary_dim=128)
PREFILL_PRODUCTS = {
    "sm80": "mma.sync",
    "sm86": "mma.sync",
    "sm89": "mma.sync",
    "sm90": "wgmma.mma_async",
    "sm100": "tcgen05.mma",
    "sm120": "mma.sync",
}


def stack_bytes(cubin, folder):
    (folder / "cubin").write_bytes(cubin)
    usage = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "cubin"], text=True
    )
    return int(re.search(r"STACK:(\d+)", usage)[1])


def assert_launches(kernels, monkeypatch):
    """The driver's double holds a launch to the card's limits, and reads arguments as the PTX declares them."""
    received = []
    monkeypatch.setattr(
        interpreter, "interpret", lambda source, grid, raw, memory: received.append((source, raw))
    )
    with contextlib.closing(Device()) as device:
        for compiled in kernels.values():
            values = {name: 16 * place for place, name in enumerate(sorted(compiled.record.parameters), 1)}
            Kernel(device, compiled.record, compiled.cubin).launch((1, 1, 1), device.stream, values)
            device.synchronize()
            source, raw = received.pop()
            formats = {"i32": "i", "fp32": "f"}
            expected = [
                struct.pack(formats.get(kind, "q"), values[name])
                for name, kind in source.signature.items()
                if kind != "constexpr"
            ]
            assert raw == [*expected, bytes(8), bytes(8)]


@pytest.mark.parametrize("arch", PREFILL_PRODUCTS)
def test_every_architecture(plug_in, monkeypatch, tmp_path, arch):
    plug_in(arch=arch)
    kernels = compile_kernels(LLAMA_3_8B, arch, ["bfloat16"])
    assert_launches(kernels, monkeypatch)
    prefill, decode = kernels["prefill.bfloat16"].ptx, kernels["decode.bfloat16"].ptx
    assert PREFILL_PRODUCTS[arch] in prefill and "mma.sync" in decode
    for ptx in (prefill, decode):
        # Keys arrive 16 bytes at a time, and some copies are still in flight while a tile is worked on.
        assert re.search(r"cp\.async\.cg.*0x10", ptx) and re.search(r"cp\.async\.wait_group\s+[1-9]", ptx)
    # The fast sine is far off at the angles of a long context.
    assert "sin.approx" not in kernels["write_cache.bfloat16"].ptx
    assert max(stack_bytes(each.cubin, tmp_path) for each in kernels.values()) == 0


@pytest.mark.parametrize(("arch", "case"), [("sm100", "256-window-soft-cap"), ("sm120", "512-sinks")])
def test_the_widest_heads_with_an_fp8_cache(plug_in, monkeypatch, tmp_path, arch, case):
    plug_in(arch=arch)
    kernels = compile_kernels(CASES[case].shape, arch, ["fp8"])
    assert_launches(kernels, monkeypatch)
    assert max(stack_bytes(each.cubin, tmp_path) for each in kernels.values()) == 0


@pytest.mark.parametrize("head_dim", [514, 33])
def test_other_head_sizes_are_refused(head_dim):
    with pytest.raises(GpuError, match=f"not {head_dim}. Use --target cpu"):
        compile_kernels(KernelShape("float16", 16, 4, 4, head_dim), "sm89", ["float16"])
