"""Each fault gets a short message that names it and the way out, and leaves no bundle."""

import os
import resource
import shutil

import pytest
import torch

from enginebox.export import export
from enginebox.runtime import EngineboxError

from support.checkpoints import edit_json, edit_tensors
from support.command import assert_refused, run
from support.vocabularies import MISTRAL_FILES, write_json

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def checkpoint(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama.checkpoint, tmp_path / "checkpoint")


def assert_export_refused(checkpoint, *words):
    with pytest.raises(EngineboxError) as refusal:
        export(checkpoint, checkpoint.with_name("bundle"))
    message = str(refusal.value).replace(str(checkpoint), "")
    assert all(word in message for word in words), message
    without_families = message.partition("These are:")[0]
    assert len(without_families) < 400 and "\n" not in message, message
    assert os.listdir(checkpoint.parent) == ["checkpoint"]


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"model_type": "mamba"}, ["config.json", "mamba", "These are:", "llama"]),
        ({"model_type": None}, ["config.json", "model_type"]),
        ({"rope_parameters": {"rope_type": "spiral"}}, ["config.json", "spiral", "yarn"]),
        ({"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2.0}}, ["dynamic", "yarn"]),
        ({"rope_parameters": {"rope_type": "linear"}}, ["config.json", "factor"]),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [4, 4]}}, ["mrope_section"]),
        ({"quantization_config": {"quant_method": "hqq"}}, ["hqq", "gptq", "--quantize"]),
        ({"is_causal": False}, ["config.json", "is_causal"]),
        ({"partial_rotary_factor": 0.5}, ["config.json", "partial_rotary_factor"]),
        ({"hidden_act": "mish"}, ["hidden_act", "mish", "silu"]),
        ({"hidden_size": "wide"}, ["config.json", "hidden_size"]),
        ({"num_key_value_heads": 4}, ["config.json", "num_key_value_heads"]),
        ({"num_hidden_layers": 0}, ["config.json", "layers"]),
        ({"num_hidden_layers": 1}, ["model.layers.1.", "config belongs"]),
        ({"num_hidden_layers": 3}, ["layers.2.", "Download it again"]),
    ],
)
def test_config(checkpoint, changes, words):
    edit_json(checkpoint / "config.json", **changes)
    assert_export_refused(checkpoint, *words)


@pytest.mark.parametrize(
    "changes, words",
    [
        ({UP: None}, ["layers.1.mlp.up_proj.weight", "Download it again"]),
        ({"lm_head.weight": None}, ["lm_head.weight", "Download it again"]),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(104)}, ["up_proj.bias", "another checkpoint"]),
        ({UP: torch.ones(72, 104)}, [UP, "[72, 104]", "[104, 72]"]),
        ({UP: torch.ones(104, 72, dtype=torch.int8)}, ["up_proj.weight", "int8", "quantization_config"]),
        ({"norm.weight": torch.ones(72)}, ["model.norm.weight", "twice"]),
    ],
)
def test_tensors(checkpoint, changes, words):
    edit_tensors(
        checkpoint,
        lambda tensors: {name: value for name, value in (tensors | changes).items() if value is not None},
    )
    assert_export_refused(checkpoint, *words)


@pytest.mark.parametrize(
    "name",
    ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"],
)
def test_a_cut_off_file(checkpoint, name):
    cut(checkpoint / name)
    assert_export_refused(checkpoint, name, "it again")


@pytest.mark.parametrize("name", ["tekken.json", "tokenizer.model.v3"])
def test_a_cut_off_vocabulary(checkpoint, name):
    (checkpoint / "tokenizer.json").unlink()
    (checkpoint / name).write_bytes(MISTRAL_FILES[name].read_bytes()[:100_000])
    assert_export_refused(checkpoint, name, "it again")


@pytest.mark.parametrize(
    "name, words",
    [
        ("model.safetensors", ["no weights"]),
        ("config.json", ["config.json"]),
        ("tokenizer.json", ["--tokenizer"]),
    ],
)
def test_a_missing_file(checkpoint, name, words):
    (checkpoint / name).unlink()
    assert_export_refused(checkpoint, *words)


@pytest.mark.parametrize(
    "shard, words", [("absent.safetensors", "missing"), ("../other.safetensors", "inside")]
)
def test_an_index_that_lists_no_file_of_the_checkpoint(checkpoint, shard, words):
    (checkpoint / "model.safetensors").unlink()
    write_json(checkpoint / "model.safetensors.index.json", {"weight_map": {UP: shard}})
    assert_export_refused(checkpoint, shard, words)


def test_a_pointer_that_git_lfs_left(checkpoint):
    (checkpoint / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\nsize 12\n")
    assert_export_refused(checkpoint, "model.safetensors", "git lfs pull")


def test_a_cut_off_bin_file(checkpoint, tiny_llama):
    (checkpoint / "model.safetensors").unlink()
    torch.save(tiny_llama.model.state_dict(), checkpoint / "pytorch_model.bin")
    cut(checkpoint / "pytorch_model.bin")
    assert_export_refused(checkpoint, "pytorch_model.bin", "cut off")


def test_code_in_a_bin_file_is_not_run(checkpoint):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(checkpoint / "ran"),)

    (checkpoint / "model.safetensors").unlink()
    torch.save({UP: MakesAFolder()}, checkpoint / "pytorch_model.bin")
    assert_export_refused(checkpoint, "pytorch_model.bin", "plain tensors")
    assert not (checkpoint / "ran").exists()


def test_a_full_disk(checkpoint):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    bundle = checkpoint.with_name("bundle")
    result = run("export", checkpoint, "-o", bundle, "--target", "cpu", preexec_fn=limit_file_size)
    assert_refused(result, str(bundle), "Free some space")
    assert os.listdir(checkpoint.parent) == ["checkpoint"]


def test_a_folder_with_files_in_it_is_not_overwritten(checkpoint):
    before = sorted(os.listdir(checkpoint))
    with pytest.raises(EngineboxError, match="already exists"):
        export(checkpoint, checkpoint)
    assert sorted(os.listdir(checkpoint)) == before


def test_what_a_killed_export_left_is_cleared_by_the_next(checkpoint):
    write_json(checkpoint.with_name(".bundle.partial-0123abcd") / "tokenizer.json", {})
    export(checkpoint, checkpoint.with_name("bundle"))
    assert sorted(os.listdir(checkpoint.parent)) == ["bundle", "checkpoint"]


@pytest.mark.parametrize("template", [5, {"default": 5}, [5]])
def test_a_chat_template_that_is_no_text(checkpoint, template):
    (checkpoint / "chat_template.jinja").unlink(missing_ok=True)
    edit_json(checkpoint / "tokenizer_config.json", chat_template=template)
    assert_export_refused(checkpoint, "tokenizer_config.json", "malformed")


def test_weights_under_another_name(checkpoint):
    (checkpoint / "model.safetensors").rename(checkpoint / "gptq_model-4bit-128g.safetensors")
    assert_export_refused(checkpoint, "gptq_model-4bit-128g.safetensors", "rename it to model.safetensors")


@pytest.mark.parametrize("code", ["int8", "int4"])
def test_nan_weights_are_not_quantised(checkpoint, code):
    edit_tensors(checkpoint, lambda tensors: tensors | {UP: tensors[UP] * torch.nan})
    with pytest.raises(EngineboxError, match=r"layers\.1\.mlp.*NaN"):
        export(checkpoint, checkpoint.with_name("bundle"), quantize=code)


def test_a_gguf_file_is_not_sent_to_its_folder(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(EngineboxError, match=r"GGUF.*the checkpoint that it was made from"):
        export(tmp_path / "model.gguf", tmp_path / "bundle")
