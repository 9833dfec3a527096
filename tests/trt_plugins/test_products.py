"""The kernels that multiply by packed weights: what the compiler makes of them, and their numbers."""

import contextlib
import re

import numpy as np
import pytest

pytest.importorskip("triton")

from enginebox.export.verify.reference_products import packed_product
from enginebox.trt_plugins.driver import Device
from enginebox.trt_plugins.packed_products import tile_rows_for
from enginebox.trt_plugins.product_compiler import compile_products

from support.machine_kinds import DRIVERS
from support.products import FORMATS, check_product, load_products, random_matrix

on_either_driver = pytest.mark.parametrize("machine", DRIVERS, indirect=True)


@pytest.mark.parametrize(
    "arch, name, instruction",
    [
        ("sm80", "nvfp4-bfloat16", "mma.sync"),
        ("sm90", "fp8-128", "wgmma.mma_async"),
        ("sm100", "int8-32", "tcgen05.mma"),
        ("sm120", "int4-128", "mma.sync"),
    ],
)
def test_weights_go_through_registers_to_the_tensor_cores(arch, name, instruction):
    format = FORMATS[name]
    kernels = compile_products([format.product(4096, 4096)], arch, [16, tile_rows_for(arch)[-1]])
    assert not any(kernel.spilled_bytes for kernel in kernels.values())
    _, for_decoding, for_prompts = (kernel.ptx for kernel in kernels.values())
    assert instruction in for_prompts
    for ptx in (for_decoding, for_prompts):
        # Weights arrive 16 bytes at a time, and some copies are still in flight while a chunk is worked on.
        assert re.search(r"cp\.async\.cg.*0x10", ptx) and re.search(r"cp\.async\.wait_group\s+[1-9]", ptx)
    # Nothing that was unpacked is written anywhere before it is multiplied.
    assert not re.search(r"st\.shared|stmatrix", for_decoding[: for_decoding.rindex("mma.sync")])


@on_either_driver
@pytest.mark.parametrize("name", FORMATS)
def test_every_format(machine, tmp_path, name):
    with contextlib.closing(Device()) as device:
        products = load_products(device, FORMATS[name], machine.arch, tmp_path, tile_rows=[16])
        # Neither the outputs nor the inputs fill their last tile, chunk or group.
        check_product(device, products, FORMATS[name], rows=3, outputs=80, inputs=208)


@on_either_driver
@pytest.mark.parametrize(
    "rows, outputs, inputs, is_split",
    [(1, 16, 1168, True), (17, 48, 1024, True), (33, 144, 1024, True), (580, 144, 32, False)],
)
def test_every_tiling(machine, tmp_path, rows, outputs, inputs, is_split):
    with contextlib.closing(Device()) as device:
        products = load_products(device, FORMATS["int4-128"], machine.arch, tmp_path)
        check_product(device, products, FORMATS["int4-128"], rows, outputs, inputs)
    if machine.driver:
        assert bool(machine.driver.launched["sum_splits"]) == is_split


@pytest.mark.parametrize("name", FORMATS)
def test_the_numpy_version(name):
    format = FORMATS[name]
    packed, weights = random_matrix(format, 80, 208)
    unpacked = packed_product(np.eye(208), packed, format.product(80, 208))
    np.testing.assert_allclose(unpacked.T, weights, rtol=2.0**-8 if format.dtype == "bfloat16" else 2.0**-11)
