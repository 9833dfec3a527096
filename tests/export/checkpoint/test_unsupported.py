"""An architecture that is not supported is refused from its config alone, with what it would need."""

import json
import re
from pathlib import Path

import pytest

from enginebox.export.checkpoint.config import read_config
from enginebox.export.model.families import FAMILIES
from enginebox.runtime import EngineboxError

LATENT = {"model_type": "deepseek_v3", "kv_lora_rank": 512}
REMOTE = {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}


@pytest.mark.parametrize(
    ("stored", "said"),
    [
        (LATENT | REMOTE, r"'deepseek_v3'.* lacks: latent attention\. Use"),
        (LATENT | REMOTE | {"model_type": "kimi_k2"}, "latent attention.*remote code"),
        ({"model_type": "nemotron_h", "mamba_num_heads": 64}, r"lacks: Mamba layers\. "),
        (
            {"model_type": "granitemoehybrid", "num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
            r"lacks: Mamba layers\. ",
        ),
        ({"model_type": "t5", "is_encoder_decoder": True}, "an encoder with cross-attention"),
        (
            {
                "model_type": "qwen3_vl",
                "vision_config": {"depth": 2},
                "text_config": {"model_type": "qwen3_vl_text"},
            },
            "'qwen3_vl' around a 'qwen3_vl_text'.*its vision tower",
        ),
        (
            {"model_type": "kimi_k25", "vision_config": {"patch_size": 14}, "text_config": LATENT},
            "its vision tower, latent attention",
        ),
        (
            {"model_type": "mistral3", "vision_config": {"patch_size": 14}}
            | {"text_config": LATENT | {"model_type": "mistral4"}},
            r"decoder of model_type 'mistral4'.* lacks: latent attention\. ",
        ),
        ({"model_type": "mistral3", "text_config": {"model_type": "llama"}}, "'llama'.*inside a mistral3"),
        ({"model_type": "starcoder2"}, "no family for it.*These are: .*llama"),
        ({"model_type": "lama"}, "transformers .* does not know it either"),
        ({"model_type": ["llama"]}, "has no model_type"),
        ({"model_type": "llama", "head_dim": 1024}, "larger than 512"),
    ],
)
def test_the_refusal_names_what_is_lacking(tmp_path, stored, said):
    (tmp_path / "config.json").write_text(json.dumps(stored))
    with pytest.raises(EngineboxError, match=said):
        read_config(tmp_path)


def test_the_manuals_table_lists_just_the_families_that_run():
    page = (Path(__file__).parents[3] / "docs/checkpoints.md").read_text()
    table = page[page.index("| `model_type` |") :].split("\n\n")[0]
    first_cells = " ".join(row.split("|")[1] for row in table.splitlines()[2:])
    listed = set(re.findall(r"`([a-z][\w-]*)`", first_cells))
    assert listed <= FAMILIES.keys()
    assert {name.removesuffix("_text") for name in FAMILIES} <= listed
