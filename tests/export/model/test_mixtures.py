"""Mixtures of experts give transformers' logits, in every layout and stored format."""

import pytest
from safetensors.torch import save_file

from support.checkpoints import MIXTURES, save_checkpoint
from support.oracle import assert_exports_as


@pytest.mark.parametrize("model_type", MIXTURES)
def test_the_published_layout_matches_transformers(tmp_path, model_type):
    assert_exports_as(tmp_path, save_checkpoint(tmp_path, model_type))


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}),
        ("granitemoe", {"attention_bias": True}),
        ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 2, "mlp_only_layers": []}),
        ("glm4_moe", {"norm_topk_prob": False, "n_group": 1, "topk_group": 1, "n_shared_experts": 2}),
    ],
)
def test_the_fused_layout_that_transformers_holds_in_memory_matches_too(tmp_path, model_type, changes):
    model = save_checkpoint(tmp_path, model_type, **changes)
    assert any(name.endswith("experts.gate_up_proj") for name in model.state_dict())
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert_exports_as(tmp_path, model)
