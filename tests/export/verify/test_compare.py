import logging
from dataclasses import replace

import pytest
import torch

from enginebox.export import export
from enginebox.export.model.families import FAMILIES
from enginebox.export.model.families.common import with_mlp
from enginebox.export.model.families.mixtures import with_experts
from enginebox.runtime import LLM, EngineboxError

from support.checkpoints import edit_json, edit_tensors, random_ids, save_checkpoint
from support.oracle import assert_generates_as
from support.quantised import QUANTISED


@pytest.fixture(autouse=True)
def reports(caplog):
    caplog.set_level(logging.INFO, "enginebox")


@pytest.mark.parametrize(
    "model_type, dtype, options",
    [
        ("llama", torch.float32, {}),
        ("gemma2", torch.bfloat16, {}),
        ("opt", torch.float32, {"dtype": "float16"}),
        ("llama", torch.float32, {"quantize": "int8"}),
        ("gpt2", torch.float32, {"quantize": "int4"}),
        ("bloom", torch.bfloat16, {"quantize": "int4"}),
    ],
)
def test_a_right_bundle_passes(tmp_path, caplog, model_type, dtype, options):
    save_checkpoint(tmp_path, model_type, dtype)
    export(tmp_path, tmp_path / "bundle", verify=True, **options)
    assert "top-token agreement" in caplog.text and "KL divergence" in caplog.text
    assert "Verified" in caplog.text


@pytest.mark.parametrize("kind", ["gptq-v2-act-order", "awq", "nvfp4", "fp8-by-row"])
def test_a_quantised_checkpoint_passes(tmp_path, caplog, kind):
    QUANTISED[kind](tmp_path)
    export(tmp_path, tmp_path / "bundle", verify=True)
    assert "agreement 100.0%" in caplog.text
    assert "looks untrained" in caplog.text and "nothing checks how its weights were unpacked" in caplog.text


def test_yarns_attn_factor_is_read_as_in_transformers_with_a_warning(tmp_path, caplog):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
    model = save_checkpoint(tmp_path, "qwen3", rope_parameters=dict(yarn))
    # The value in DeepSeek-R1-0528-Qwen3-8B, which cancels 1 + 0.1 ln 4.
    edit_json(tmp_path / "config.json", rope_parameters=yarn | {"attn_factor": 0.8782488562869419})
    with LLM(export(tmp_path, tmp_path / "bundle", verify=True)) as llm:
        assert_generates_as(llm, model, [random_ids(20)])
    assert caplog.text.count('add "attention_factor": 1 beside it') == 1


@pytest.mark.parametrize("dtype, options", [(torch.float32, {}), (torch.bfloat16, {"quantize": "int4"})])
def test_a_wrong_graph_fails_and_leaves_nothing(tmp_path, monkeypatch, dtype, options):
    right = FAMILIES["llama"]

    def wrong(config):
        spec, names = right(config)
        return with_mlp(spec, activation="relu"), names

    monkeypatch.setitem(FAMILIES, "llama", wrong)
    save_checkpoint(tmp_path, dtype=dtype)
    with pytest.raises(EngineboxError, match="Verification failed"):
        export(tmp_path, tmp_path / "bundle", verify=True, **options)
    assert not list(tmp_path.glob("*bundle*"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_near_ties_between_experts_are_no_failure(tmp_path, caplog, dtype):
    def with_twins(tensors):
        """Only float32's last bits tell experts 0 and 1 apart, so implementations disagree about the better."""
        router = tensors["model.layers.0.block_sparse_moe.gate.weight"]
        router[1] = router[0] + 1e-7 * router[2]
        return tensors

    save_checkpoint(tmp_path, "mixtral")
    edit_tensors(tmp_path, with_twins)
    export(tmp_path, tmp_path / "bundle", dtype=dtype, verify=True)
    assert "Near ties between experts" in caplog.text and "Verified" in caplog.text


def test_near_ties_do_not_excuse_wrong_routing(tmp_path, monkeypatch):
    right = FAMILIES["mixtral"]

    def wrong(config):
        spec, names = right(config)
        experts = spec.layers[0].feed_forward
        return with_experts(
            spec, replace(experts, routing=replace(experts.routing, renormalise=False))
        ), names

    monkeypatch.setitem(FAMILIES, "mixtral", wrong)
    save_checkpoint(tmp_path, "mixtral", torch.bfloat16)
    with pytest.raises(EngineboxError, match="Verification failed"):
        export(tmp_path, tmp_path / "bundle", verify=True)


def test_a_tensorrt_bundle_without_a_gpu_has_its_graph_evaluated(tmp_path, caplog, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    save_checkpoint(tmp_path, dtype=torch.bfloat16)
    bundle = export(tmp_path, tmp_path / "bundle", target="tensorrt-rtx", gpu_arch="sm86", verify=True)
    assert "engine itself was not run" in caplog.text and "Verified" in caplog.text
    assert b"PagedAttention" in (bundle / "model.plan").read_bytes()
