"""What cannot be applied is refused by name, with the way out."""

import json
import shlex
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from enginebox.cli.arguments import parse
from enginebox.cli.commands import export
from enginebox.export.checkpoint.locate import locate
from enginebox.runtime import LLM, EngineboxError

from support.checkpoints import edit_json

LAYER = "base_model.model.model.layers.1"
QUERY = f"{LAYER}.self_attn.q_proj"


@pytest.fixture
def folder(adapted, tmp_path):
    return shutil.copytree(adapted.folders["attention"], tmp_path / "adapter")


def load(bundle, folder, **options):
    LLM(bundle, enable_lora=True, lora_modules={"sql": folder}, kv_cache_tokens=16, **options).close()


def pair(module, outputs=96, inputs=72):
    return {
        f"{module}.lora_A.weight": torch.ones(4, inputs),
        f"{module}.lora_B.weight": torch.ones(outputs, 4),
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, 'peft_type: "IA3"'),
        ({"use_dora": True}, "DoRA.*merge_and_unload"),
        ({"modules_to_save": ["lm_head"]}, r'modules_to_save: \["lm_head"\]'),
        ({"bias": "all"}, "cannot change biases"),
        ({"alora_invocation_tokens": [5]}, "aLoRA"),
        ({"target_parameters": ["down_proj"]}, "routed experts"),
        ({"init_lora_weights": "pissa_niter_4"}, "model's own weights"),
        ({"r": 8}, "calls for a matrix of rank 8"),
        ({"r": 0}, "Cannot read.*>= 1"),
        ({"alpha_pattern": {"(": 1}}, "invalid pattern"),
    ],
)
def test_a_config(adapted, folder, changes, message):
    edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(EngineboxError, match=f"The adapter sql cannot be used.*{message}"):
        load(adapted.bundle, folder)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(4, 400)}, "change embeddings"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(96)}, "lora_magnitude_vector. That is no LoRA matrix"),
        (pair("base_model.model.lm_head", 400), "the LM head"),
        (pair(f"{LAYER}.mlp.experts.0.up_proj"), "routed experts"),
        (pair(f"{LAYER}0.self_attn.q_proj"), "layers.10.self_attn.q_proj, which is no linear layer"),
        (pair(QUERY, inputs=64), r"shape \(96, 64\), and the model's has \(96, 72\)"),
        ({f"{LAYER}.mlp.up_proj.lora_A.weight": torch.ones(4, 72)}, "lacks .*up_proj.lora_B"),
        ({f"{QUERY}.lora_A.weight": torch.full((4, 72), torch.nan)}, "NaN"),
    ],
)
def test_tensors(adapted, folder, tensors, message):
    file = folder / "adapter_model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()} | tensors, file)
    with pytest.raises(EngineboxError, match=f"The adapter sql cannot be used.*{message}"):
        load(adapted.bundle, folder)


def test_files_that_are_missing_or_damaged(adapted, folder, monkeypatch):
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    load(adapted.bundle, folder)
    (folder / "adapter_model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(EngineboxError, match="git lfs pull"):
        load(adapted.bundle, folder)
    with pytest.raises(EngineboxError, match=r"has no adapter_config\.json"):
        load(adapted.bundle, folder.parent)
    with pytest.raises(EngineboxError, match="is an adapter, not a model"):
        locate(str(folder))
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(EngineboxError, match="needs torch"):
        load(adapted.bundle, adapted.folders["pickled"])


def test_limits(adapted, folder):
    with pytest.raises(EngineboxError, match=r"rank 4, but --max-lora-rank is 2\. Set --max-lora-rank 4"):
        load(adapted.bundle, folder, max_lora_rank=2)
    with pytest.raises(
        EngineboxError, match=r"only --max-loras 2, not 3\..* --max-loras 3 --max-lora-rank 16$"
    ):
        load(adapted.bundle, folder, max_loras=3)
    with pytest.raises(EngineboxError, match="--max-loras must be a whole number from 1"):
        load(adapted.bundle, folder, max_loras=0)
    with pytest.raises(EngineboxError, match="needs --enable-lora"):
        LLM(adapted.bundle, lora_modules={"sql": folder})
    edit_json(folder / "adapter_config.json", rank_pattern={"v_proj": 32})
    with pytest.raises(EngineboxError, match=r"sql has rank 32\..* --max-loras 2 --max-lora-rank 32$"):
        load(adapted.bundle, folder)


def test_a_bundle_without_room_names_a_command_that_makes_one_with_it(
    tiny_llama, folder, tmp_path, monkeypatch
):
    bundle = shutil.copytree(tiny_llama.bundle, tmp_path / "my bundle")
    with pytest.raises(EngineboxError, match="exported without --enable-lora") as refusal:
        load(bundle, folder, max_loras=3)
    monkeypatch.chdir(tiny_llama.checkpoint.parent)
    _, settings = parse(shlex.split(str(refusal.value).partition(": enginebox ")[2]))
    export.run(settings)
    load(tmp_path / "my bundle-lora", folder, max_loras=3)
