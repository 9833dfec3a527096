import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from enginebox.export.tensors import Tensors
from enginebox.runtime.errors import EngineboxError


@pytest.mark.parametrize("name, save", [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_one_expert_is_read_from_a_fused_tensor(tmp_path, name, save):
    fused = torch.arange(24).reshape(3, 2, 4).bfloat16()
    save({"model.fused": fused, "model.scales": torch.tensor([1.0, 2.0, 3.0])}, tmp_path / name)
    tensors = Tensors([tmp_path / name])
    np.testing.assert_array_equal(tensors.read_floats("fused", (3, 2, 4), index=2), fused[2].float())
    with pytest.raises(EngineboxError, match=r"no use: model\.scales\."):
        tensors.check_all_used("")
    assert tensors.read("scales", index=1) == 2
    with pytest.raises(EngineboxError, match=r"has shape \[3, 2, 4\], but the config calls for \[4, 2, 4\]"):
        tensors.read("fused", (4, 2, 4), index=0)
