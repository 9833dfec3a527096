"""--hf-overrides and --quantization."""

import json

import pytest
import transformers

from enginebox.cli.models.bundles import runnable_bundle
from enginebox.cli.models.targets import export_options
from enginebox.cli.settings.fields import Settings
from enginebox.export.checkpoint.config import read_config
from enginebox.export.options import ExportOptions
from enginebox.runtime import LLM, EngineboxError

from support.checkpoints import random_ids
from support.oracle import assert_generates_as

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.fixture
def saved(tmp_path):
    def save(model_type="llama", **stored):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | stored))
        return tmp_path

    return save


@pytest.mark.parametrize(
    "stored",
    [
        {"rope_theta": 500, "rope_scaling": None},
        {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_theta": 500, **LINEAR}},
    ],
)
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_rotary_scaling_is_replaced_whichever_name_each_side_uses(saved, stored, key):
    def rope(overrides):
        options = ExportOptions(hf_overrides=overrides)
        return read_config(saved(**stored), options).transformers_config.rope_parameters

    assert rope({key: YARN}) == {"rope_theta": 500, **YARN}
    assert rope({key: None}) == {"rope_theta": 500, "rope_type": "default"}
    assert rope({"rope_theta": 7}) == {**rope({}), "rope_theta": 7}


def test_overrides_reach_a_wrapped_decoder(saved):
    folder = saved("gemma3", text_config={"max_position_embeddings": 64, "num_hidden_layers": 2})
    for overrides in ({"max_position_embeddings": 99}, {"text_config": {"max_position_embeddings": 99}}):
        spec = read_config(folder, ExportOptions(hf_overrides=overrides)).spec
        assert (spec.max_positions, len(spec.layers)) == (99, 2)
    with pytest.raises(EngineboxError, match="sets max_positions, which is no key of a gemma3_text"):
        read_config(folder, ExportOptions(hf_overrides={"text_config": {"max_positions": 99}}))


def test_scaling_for_each_kind_of_layer_must_name_the_kind(saved):
    kinds = {"full_attention": {"rope_theta": 9}, "sliding_attention": {"rope_theta": 5}}
    folder = saved("gemma3_text", rope_parameters=kinds)
    options = ExportOptions(hf_overrides={"rope_parameters": {"full_attention": LINEAR}})
    rope = read_config(folder, options).transformers_config.rope_parameters
    assert rope["full_attention"] == {"rope_theta": 9, **LINEAR}
    with pytest.raises(EngineboxError, match="under full_attention or sliding_attention"):
        read_config(folder, ExportOptions(hf_overrides={"rope_scaling": LINEAR}))


def test_overrides_get_a_bundle_of_their_own_which_agrees_with_transformers(tiny_llama):
    def bundle(model=tiny_llama.checkpoint, **settings):
        return runnable_bundle(Settings(model=str(model), target="cpu", **settings)).path

    overrides = {"rope_parameters": {"rope_theta": 50.0, **YARN}}
    overridden = bundle(hf_overrides=overrides)
    assert overridden != bundle()
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama.checkpoint, **overrides)
    with LLM(overridden) as llm:
        assert_generates_as(llm, model, [random_ids(40)])

    assert bundle(overridden, hf_overrides=overrides) == overridden
    with pytest.raises(EngineboxError, match=r"--hf-overrides .* cannot be applied"):
        bundle(tiny_llama.bundle, hf_overrides=overrides)


def test_quantization_names_the_stored_format_or_asks_for_fp8(saved):
    def quantize(folder, quantization):
        return export_options(
            Settings(model=str(folder), target="tensorrt", quantization=quantization)
        ).quantize

    assert quantize(saved(), "fp8") == "fp8"
    with pytest.raises(EngineboxError, match="is not quantised"):
        quantize(saved(), "awq")
    stored = saved(quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})
    assert quantize(stored, "fp8") is None
    with pytest.raises(EngineboxError, match="stored as fp8"):
        quantize(stored, "gptq")
