"""The gated delta net's kernels: what the compiler makes of them, and their numbers."""

import contextlib
import re
from dataclasses import replace

import pytest

pytest.importorskip("triton")

from enginebox.trt_plugins.delta_net_compiler import compile_delta_nets
from enginebox.trt_plugins.driver import Device
from enginebox.trt_plugins.errors import GpuError

from support.delta_net import QWEN3_5_9B, RAGGED
from support.delta_net_kernels import MIXED_STEPS, check_delta_net
from support.machine_kinds import DRIVERS


def test_the_state_stays_in_registers_and_prompts_use_the_tensor_cores():
    kernels = compile_delta_nets([QWEN3_5_9B], "bfloat16", "sm90")
    assert not any(kernel.spilled_bytes for kernel in kernels.values())
    assert "wgmma.mma_async" in kernels["delta_net.recur_by_chunks"].ptx
    decoding = kernels["delta_net.recur"].ptx
    assert re.search(r"ld\.global\.v4", decoding) and re.search(r"st\.global\.v4", decoding)


@pytest.mark.parametrize("machine", DRIVERS, indirect=True)
def test_prompts_drafts_and_single_tokens_in_one_step(machine, tmp_path):
    with contextlib.closing(Device()) as device:
        check_delta_net(device, RAGGED, "float16", machine.arch, tmp_path, MIXED_STEPS)


@pytest.mark.parametrize(
    ("layers", "message"),
    [([replace(RAGGED, key_dim=512)], "not 512"), ([RAGGED, QWEN3_5_9B], "the same sizes in every")],
)
def test_what_the_kernels_cannot_take_is_refused(layers, message):
    with pytest.raises(GpuError, match=f"{message}.*--target cpu"):
        compile_delta_nets(layers, "float16", "sm89")
