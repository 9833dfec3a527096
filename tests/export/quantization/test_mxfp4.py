"""MXFP4 stays in four bits, and keeps its exact values, on both targets."""

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from enginebox.export.model.expert_join import joined
from enginebox.export.model.matrix import Matrix, Scaling
from enginebox.export.quantization.config import packed_format
from enginebox.export.quantization.packed import PackedReader
from enginebox.export.targets.fp4_scales import with_fp8_scales
from enginebox.export.tensors import Tensors
from enginebox.runtime import EngineboxError

from support.graphs import graph_divergence, write_tensorrt_graph
from support.oracle import assert_exports_as
from support.quantised import save_compressed

random = np.random.default_rng(0)


def fp4_matrix(scales, group_size, global_scale=1.0):
    codes = random.integers(0, 16, (len(scales), scales.shape[1] * group_size), np.uint8)
    scaling = Scaling(scales.astype(np.float32), group_size, global_scale=global_scale)
    return Matrix("w", codes.view(ml_dtypes.float4_e2m1fn), scaling=scaling)


def as_the_gpu_reads(matrix):
    codes, scales, row_factors = with_fp8_scales(matrix)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    return (
        values * scales.view(ml_dtypes.float8_e4m3fn).astype(np.float64).repeat(16, 1) * row_factors[:, None]
    )


def test_compressed_tensors_mxfp4(tmp_path, caplog):
    model = save_compressed(tmp_path, "MXFP4A16")
    assert_exports_as(tmp_path, model)
    assert graph_divergence(write_tensorrt_graph(tmp_path, tmp_path / "gpu"), model) < 2e-4
    assert "Widened" not in caplog.text and "does not know" not in caplog.text


def test_blocks_and_scales_are_read_as_transformers_reads_them(tmp_path, caplog):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.from_numpy(random.integers(0, 256, (3, 8, 4, 16), np.uint8))
    scales = torch.from_numpy(
        random.integers(0, 18, (3, 8, 4), np.uint8) + np.arange(95, 111, 2, np.uint8)[:, None]
    )
    blocks[:, 0], scales[:, 0] = 0, 0
    blocks[:, 1, 2], scales[:, 1, 2] = 0x80, 0
    save_file(
        {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}, tmp_path / "a.safetensors"
    )
    reader = PackedReader(Tensors([tmp_path / "a.safetensors"]), packed_format({"quant_method": "mxfp4"}))
    for expert, expected in enumerate(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)):
        matrix = reader.read_expert("experts.down_proj", expert, 3, 8, 128, transposed=True)
        np.testing.assert_array_equal(matrix.widened("float32").values, expected.T)
        np.testing.assert_array_equal(as_the_gpu_reads(matrix), expected.T)
        assert matrix.scaling.scales.min() >= 2.0**-32
    assert not caplog.text


def test_scales_too_far_apart_for_the_gpu_are_rounded_with_a_warning(caplog):
    matrix = fp4_matrix(2.0 ** np.array([[0, -17, -18, -30]]), 32)
    errors = np.abs(as_the_gpu_reads(matrix) - matrix.widened("float32").values)
    assert not errors[:, :64].any() and 0 < errors.max() <= 2.0**-19
    assert "Rounded 2 groups of w" in caplog.text


def test_a_gate_and_up_with_different_global_scales_stay_nvfp4():
    scales = random.integers(0, 127, (2, 200, 6), np.uint8).view(ml_dtypes.float8_e4m3fn)
    parts = [fp4_matrix(scales[0], 16, 0.0013), fp4_matrix(scales[1], 16, 0.00071)]
    expected = np.concatenate([part.widened("float32").values for part in parts])
    np.testing.assert_allclose(as_the_gpu_reads(joined("both", *parts)), expected, rtol=2e-6)
    with pytest.raises(EngineboxError, match="neither NVFP4 nor MXFP4"):
        with_fp8_scales(fp4_matrix(random.uniform(1, 2, (4, 6)), 16))
