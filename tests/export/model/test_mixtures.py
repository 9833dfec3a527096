"""Mixtures of experts give transformers' logits, in every layout."""

import onnx
import pytest
import torch
from safetensors.torch import save_file

from enginebox.cli.commands import inspect
from enginebox.cli.settings.fields import Settings
from enginebox.export import export
from enginebox.runtime import EngineboxError

from support.checkpoints import MIXTURES, edit_json, edit_tensors, save_checkpoint
from support.graphs import graph_divergence, write_tensorrt_graph
from support.oracle import assert_exports_as


@pytest.mark.parametrize("model_type", MIXTURES)
def test_the_published_layout_matches_transformers(tmp_path, capsys, model_type):
    model = save_checkpoint(tmp_path, model_type)
    inspect.run(Settings(str(assert_exports_as(tmp_path, model))))
    config = model.config
    assert f"{config.num_experts_per_tok} of {config.num_local_experts} experts" in capsys.readouterr().out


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


def test_glms_layer_for_predicting_further_tokens_is_skipped_only_if_the_config_has_it(tmp_path):
    model = save_checkpoint(tmp_path, "glm4_moe")
    names = ("eh_proj", "shared_head.head", "mlp.experts.0.gate_proj")
    further = {f"model.layers.2.{name}.weight": torch.ones(3, 3) for name in names}
    edit_tensors(tmp_path, lambda tensors: tensors | further)
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=1)
    assert_exports_as(tmp_path, model)
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(EngineboxError, match=r"no use: model\.layers\.2"):
        export(tmp_path, tmp_path / "other")


def test_one_all_reduce_serves_the_routed_experts_and_the_shared_one(tmp_path):
    model = save_checkpoint(tmp_path, "glm4_moe", torch.float16, with_tokenizer=False)
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", dtype="float16", tensor_parallel_size=2)
    nodes = onnx.load(graph, load_external_data=False).graph.node
    # One for the embedding, and then one for each sublayer.
    assert sum(node.op_type == "AllReduce" for node in nodes) == 1 + 2 * model.config.num_hidden_layers
    assert graph_divergence(graph, model, length=10) < 5e-5
