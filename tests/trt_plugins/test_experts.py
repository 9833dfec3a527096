"""The kernels of a mixture of experts: what the compiler makes of them, and their numbers."""

import contextlib
import re
from dataclasses import replace

import pytest

pytest.importorskip("triton")

from enginebox.trt_plugins.driver import Device
from enginebox.trt_plugins.expert_compiler import compile_expert_product

from support.expert_kernels import EXPERT_FORMATS, Shape, check_experts, load_kernels
from support.machine_kinds import DRIVERS

on_either_driver = pytest.mark.parametrize("machine", DRIVERS, indirect=True)

FLOAT16 = EXPERT_FORMATS["float16"]
# No size fills its last tile or chunk.
SMALL = Shape(experts=5, top_k=2, hidden_size=80, size=48)


def check(machine, folder, layer, tokens, tile_rows=(16,), **options):
    """Returns the kernels that ran, if the driver's double is there to say."""
    with contextlib.closing(Device()) as device:
        cubins = load_kernels(device, layer, machine.arch, folder, tile_rows)
        check_experts(device, cubins, layer, tokens, **options)
    return machine.driver and set(machine.driver.launched)


def test_prompts_use_the_tensor_cores_without_spills():
    layer = Shape(128, 8, 2048, 768).layer(EXPERT_FORMATS["bfloat16"])
    kernel = compile_expert_product(layer.gate_up, 128, "sm90")
    assert not kernel.spilled_bytes and kernel.record.constants["COLUMNS"] == 256
    assert "wgmma.mma_async" in kernel.ptx
    # Operands arrive 16 bytes at a time, and some copies are still in flight while a chunk is worked on.
    assert re.search(r"cp\.async\.cg.*0x10", kernel.ptx) and re.search(
        r"cp\.async\.wait_group\s+[1-9]", kernel.ptx
    )


@on_either_driver
@pytest.mark.parametrize(
    "gating",
    [{"activation": name} for name in ("gelu_tanh", "gelu", "relu")] + [{"limit": 1.5, "alpha": 1.702}],
)
def test_one_token_needs_no_sorting(machine, tmp_path, gating):
    launched = check(machine, tmp_path, replace(SMALL, top_k=1).layer(FLOAT16, **gating), tokens=1)
    assert launched in (None, {"expert_product", "combine_experts"})


@on_either_driver
@pytest.mark.parametrize("tokens, tile_rows", [(21, (16,)), (70, ())])
def test_uneven_routing_and_garbage_in_the_padding(machine, tmp_path, tokens, tile_rows):
    check(machine, tmp_path, SMALL.layer(FLOAT16), tokens, tile_rows, padding=3, among=[0, 2, 3])


@on_either_driver
def test_few_tiles_have_their_inputs_split(machine, tmp_path):
    if machine.driver:
        machine.driver.multiprocessors = 16
    launched = check(machine, tmp_path, Shape(2, 1, 528, 16).layer(FLOAT16), tokens=2)
    assert not launched or "gate_splits" in launched
    check(machine, tmp_path, Shape(2, 2, 16, 528).layer(FLOAT16), tokens=1)


@on_either_driver
def test_packed_weights_in_an_order_of_their_own(machine, tmp_path):
    layer = Shape(3, 2, 72, 16).layer(EXPERT_FORMATS["nvfp4-float16"], gathers=True)
    check(machine, tmp_path, layer, tokens=2, padding=1)


@on_either_driver
def test_an_expert_more_than_8_gib_into_its_layer(machine, tmp_path):
    if machine.driver:
        machine.driver.memory_bytes = 16 << 30
    layer = Shape(2**21, 1, 16, 16).layer(FLOAT16)
    assert layer.size > 2**33
    check(machine, tmp_path, layer, tokens=1, among=[layer.experts - 1])
