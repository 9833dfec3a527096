"""What follows from a config alone."""

import json

import pytest
import torch

from enginebox.export import export
from enginebox.export.checkpoint.config import generation_defaults, read_config
from enginebox.export.checkpoint.sizes import bundle_dtype, weight_bytes
from enginebox.export.options import ExportOptions
from enginebox.export.tokenizer.convert import export_tokenizer
from enginebox.runtime import EngineboxError
from enginebox.runtime.bundle.manifest import GenerationDefaults

from support.checkpoints import edit_json, save_checkpoint, tiny_tokenizer

YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 100}
NVFP4 = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "config_groups": {"all": {"weights": {"num_bits": 4, "type": "float", "group_size": 16}}},
}


def config_of(folder, model_type, **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | settings))
    return read_config(folder)


@pytest.mark.parametrize(
    "model_type, stated, scaling, expected",
    [
        ("qwen2", 100, YARN, 400),
        ("qwen2", 400, YARN, 400),
        ("llama", 100, {"type": "linear", "factor": 2.0}, 200),
        ("gpt_neox", 100, {"type": "linear", "factor": 2.0}, 200),
        ("gemma3_text", 100, {"rope_type": "linear", "factor": 8.0}, 100),
    ],
)
def test_rotary_scaling_lengthens_the_context(tmp_path, model_type, stated, scaling, expected):
    config = config_of(tmp_path, model_type, max_position_embeddings=stated, rope_scaling=scaling)
    assert config.spec.max_positions == expected


@pytest.mark.parametrize(
    "model_type, key, value",
    [
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("mistral", "llama_4_scaling", {"beta": 0.1}),
        ("ministral3", "llama_4_scaling", {"beta": 0.7}),
        ("gpt2", "add_cross_attention", True),
        ("opt", "layer_norm_elementwise_affine", False),
        ("bloom", "apply_residual_connection_post_layernorm", True),
        ("mpt", "norm_type", "rmsnorm"),
        ("mpt", "logit_scale", 0.5),
        ("mpt", "ffn_config", {"ffn_type": "mptglu"}),
    ],
)
def test_a_switch_that_the_graph_would_not_follow_is_refused_by_name(tmp_path, model_type, key, value):
    with pytest.raises(EngineboxError, match=f"{key} is .*not supported"):
        config_of(tmp_path, model_type, **{key: value})


@pytest.mark.parametrize(
    "key, value",
    [("alibi", False), ("attn_type", "multiquery_attention"), ("prefix_lm", True), ("qk_ln", True)],
)
def test_another_kind_of_attention_in_mpt_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(EngineboxError, match=f"{key} is .*not supported"):
        config_of(tmp_path, "mpt", attn_config={key: value})


def test_sampling_defaults_fall_back_to_the_config(tmp_path, caplog):
    config = config_of(tmp_path, "llama", temperature=0.5, presence_penalty=1.0)
    assert generation_defaults(tmp_path, config, None).temperature == 0.5
    assert "config.json sets presence_penalty" in caplog.text
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.25}')
    assert generation_defaults(tmp_path, config, None).temperature == 0.25


def test_the_generation_config_is_carried_over_and_the_tokenizer_s_eos_is_added(tmp_path):
    config = config_of(tmp_path, "llama")
    sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.1}
    file = tmp_path / "generation_config.json"
    file.write_text(json.dumps({"eos_token_id": [9, 5], "do_sample": True, **sampling}))
    assert generation_defaults(tmp_path, config, tokenizer_eos=7) == GenerationDefaults([5, 7, 9], **sampling)

    edit_json(file, do_sample=False)
    assert generation_defaults(tmp_path, config, None).temperature == 0
    edit_json(file, top_p=90)
    with pytest.raises(EngineboxError, match=r"generation_config\.json.*top_p"):
        generation_defaults(tmp_path, config, None)


def test_gemma_avoids_float16_on_a_gpu(tmp_path, caplog):
    spec = config_of(tmp_path, "gemma2").spec
    assert bundle_dtype("float16", spec, ExportOptions("tensorrt")) == "bfloat16"
    assert bundle_dtype("float16", spec, ExportOptions("cpu")) == "float16"
    assert "overflow" not in caplog.text
    assert bundle_dtype("float16", spec, ExportOptions("tensorrt", dtype="float16")) == "float16"
    assert "overflow" in caplog.text


def test_the_forecast_of_bfloat16_on_the_cpu_is_the_size_of_the_bundle(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 8}
    save_checkpoint(tmp_path, "llama", torch.bfloat16, **sizes)
    stored = (export(tmp_path, tmp_path / "bundle", target="cpu") / "model.weights").stat().st_size
    forecast = weight_bytes(read_config(tmp_path), "bfloat16", ExportOptions("cpu"))
    assert forecast == pytest.approx(stored, rel=0.05)


@pytest.mark.parametrize(
    "quantization, share",
    [
        (NVFP4, 9 / 32),
        ({"quant_method": "fp8", "weight_block_size": [8, 8]}, 3 / 4),
        ({"quant_method": "awq", "group_size": 32}, 5 / 16),
    ],
)
def test_the_forecast_counts_packed_weights_with_their_scales(tmp_path, quantization, share):
    def layer_bytes(config):
        tables = 2 * 2 * config.spec.vocab_size * config.spec.hidden_size
        return weight_bytes(config, "float16", ExportOptions("tensorrt")) - tables

    plain = layer_bytes(config_of(tmp_path, "llama"))
    packed = layer_bytes(config_of(tmp_path, "llama", quantization_config=quantization))
    assert packed == pytest.approx(share * plain, rel=0.01)


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "mxfp4"},
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "exclude_modules": ["model.layers.*.self_attn*"]},
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["re:.*self_attn.*", "re:("]},
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.layers.0.self_attn", "gate"]},
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"model.layers.0.mlp.experts": {"quant_algo": "NVFP4"}},
        },
    ],
)
def test_the_forecast_packs_only_what_the_checkpoint_does(tmp_path, quantization):
    def forecast(**changes):
        config = config_of(
            tmp_path, "gpt_oss", num_hidden_layers=1, intermediate_size=64, num_local_experts=8, **changes
        )
        return weight_bytes(config, "float16", ExportOptions("tensorrt")), config.spec

    (plain, spec), (packed, _) = forecast(), forecast(quantization_config=quantization)
    assert plain - packed == 8 * 3 * 64 * spec.hidden_size * (2 - 9 / 16)


@pytest.mark.parametrize("has_json", [True, False])
def test_mpts_own_config_does_not_stop_its_tokenizer(tmp_path, has_json):
    tokenizer = tiny_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="GPTNeoXTokenizer")
    if not has_json:
        tokenizer.backend_tokenizer.model.save(str(tmp_path))
        (tmp_path / "tokenizer.json").unlink()
    config = config_of(tmp_path, "mpt", attn_config={"alibi": True, "clip_qkv": 6})
    (tmp_path / "bundle").mkdir()
    vocabulary, _ = export_tokenizer(tmp_path, config, tmp_path / "bundle")
    assert vocabulary.token_count >= tokenizer.vocab_size
