"""Our GPTQ and AWQ fixtures are what AutoGPTQ and AutoAWQ write.

Neither library imports beside a current transformers, so one file of each is loaded by itself from the folder
that TEST_QUANTIZERS names. .ci/run fills that folder.
"""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from support.quantised import awq_tensors, gptq_tensors, random_layer

FOLDER = os.environ.get("TEST_QUANTIZERS")
pytestmark = pytest.mark.skipif(not FOLDER, reason="TEST_QUANTIZERS is not set")


@pytest.mark.parametrize("bits", [4, 8])
def test_autogptq_packs_the_same_tensors(bits):
    module = runpy.run_path(Path(FOLDER, "auto_gptq/nn_modules/qlinear/qlinear_cuda.py"))
    codes, zeros, scales, group_of, weights = random_layer(np.random.default_rng(0), 64, 128, bits, 32, True)
    linear = torch.nn.Linear(128, 64, bias=False)
    linear.weight.data = weights
    packed = module["QuantLinear"](bits, 32, 128, 64, bias=False)
    packed.pack(
        linear, torch.tensor(scales).float(), torch.tensor(zeros).float(), torch.tensor(group_of).int()
    )
    for name, tensor in gptq_tensors(codes, zeros, scales, group_of, bits, "gptq").items():
        assert torch.equal(tensor, getattr(packed, name)), name


def test_autoawq_reads_the_same_weights():
    module = runpy.run_path(Path(FOLDER, "awq/utils/packing_utils.py"))
    codes, zeros, scales, _, weights = random_layer(np.random.default_rng(0), 64, 128, 4, 32)
    tensors = awq_tensors(codes, zeros, scales)
    read = module["dequantize_gemm"](tensors["qweight"], tensors["qzeros"], tensors["scales"].float(), 4, 32)
    assert torch.equal(read.T, weights)
