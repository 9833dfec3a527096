"""Ministral 3 as Mistral publishes it: beside a vision tower, in both layouts."""

import json

import numpy as np
import pytest

from enginebox.export import export
from enginebox.export.checkpoint.config import read_config
from enginebox.runtime import LLM, EngineboxError, SamplingParams

from support import images
from support.checkpoints import MINISTRAL3_ROPE, edit_json

TRAINED = {"original_max_position_embeddings": 16}
PARAMS = {
    "yarn": TRAINED | {"factor": 16, "apply_scale": False, "beta": 32, "alpha": 1},
    "llama_4_scaling": TRAINED | {"beta": 0.3},
    "kv_lora_rank": None,
}


@pytest.mark.parametrize("is_mistrals_layout", [False, True])
def test_it_sees_an_image_as_transformers_does(tmp_path, is_mistrals_layout):
    rope = MINISTRAL3_ROPE | {"type": "yarn", "max_position_embeddings": 512}
    model = images.save_mistral3(tmp_path, model_type="ministral3", rope_parameters=rope)
    if is_mistrals_layout:
        images.convert_to_mistrals_layout(tmp_path, model)
        edit_json(tmp_path / "params.json", **PARAMS)
    messages = [images.user(images.noise(70, 50), "What is this?")]
    params = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, logprobs=0)
    with LLM(export(tmp_path, tmp_path / "bundle", verify=True), threads=1) as llm:
        (choice,) = llm.chat([messages], params)[0].choices
    prompt = images.official_prompt(tmp_path, messages)
    assert len(prompt.tokens) > 32
    expected = images.reference_logprobs_after(model, prompt, choice.token_ids)
    np.testing.assert_allclose([entry.logprob for entry in choice.logprobs], expected.max(-1), atol=5e-4)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"llama_4_scaling": {"original_max_position_embeddings": 8, "beta": 0.3}}, "the same original_max"),
        ({"llama_4_scaling": {"beta": 0.3}}, "just beta and"),
        ({"kv_lora_rank": 512}, "latent attention"),
    ],
)
def test_params_that_cannot_be_followed_are_refused(tmp_path, changes, said):
    sizes = dict.fromkeys(("dim", "hidden_dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size"), 4)
    (tmp_path / "params.json").write_text(json.dumps(sizes | {"norm_eps": 1e-5} | PARAMS | changes))
    with pytest.raises(EngineboxError, match=said):
        read_config(tmp_path)
