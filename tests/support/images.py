"""A tiny Mistral 3 with its vision tower, images for it, and what its makers' libraries make of them."""

import base64
import io
import json
import re

import numpy as np
import torch
import transformers
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from PIL import Image
from safetensors.torch import save_file

from .checkpoints import randomised
from .vocabularies import write_json, write_small_tekken

PATCH_SIZE, MAX_SIZE = 6, 90
_TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER = {"hidden_size": 48, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 3}
_MISTRAL_NAMES = {
    r"model\.language_model\.embed_tokens": "tok_embeddings",
    r"model\.language_model\.": "",
    r"model\.vision_tower": "vision_encoder",
    r"model\.multi_modal_projector\.linear_1": "vision_language_adapter.w_in",
    r"model\.multi_modal_projector\.linear_2": "vision_language_adapter.w_out",
    r"model\.multi_modal_projector\.norm": "pre_mm_projector_norm",
    r"model\.multi_modal_projector\.": "",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    r"\.([qkvo])_proj": r".w\1",
    r"\bmlp": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def save_mistral3(folder, merge_size=2, version="v11", bias=False, **text_changes):
    text = _TEXT | {"num_key_value_heads": 1, "head_dim": 32, "vocab_size": 2900, "rms_norm_eps": 1e-5}
    text |= {"model_type": "mistral", "sliding_window": None, "max_position_embeddings": 512}
    config = transformers.Mistral3Config(
        text_config=text | text_changes,
        vision_config=_TOWER | {"model_type": "pixtral", "patch_size": PATCH_SIZE, "hidden_act": "silu"},
        spatial_merge_size=merge_size,
        multimodal_projector_bias=bias,
        tie_word_embeddings=False,
    )
    model = randomised(transformers.Mistral3ForConditionalGeneration(config))
    model.save_pretrained(folder)
    tekken = write_small_tekken(folder, version)
    image = {"image_patch_size": PATCH_SIZE, "max_image_size": MAX_SIZE, "spatial_merge_size": merge_size}
    write_json(tekken, json.loads(tekken.read_text()) | {"image": image})
    return model


def convert_to_mistrals_layout(folder, model):
    tensors = {}
    for name, tensor in model.state_dict().items():
        if re.search("[qk]_proj", name):
            heads = (_TOWER if "vision" in name else _TEXT)["num_attention_heads"]
            heads = 1 if "self_attn.k" in name else heads
            tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        for old, new in _MISTRAL_NAMES.items():
            name = re.sub(old, new, name)
        tensors[name] = tensor.contiguous()
    for file in ("config.json", "model.safetensors"):
        (folder / file).unlink()
    save_file(tensors, folder / "consolidated.safetensors")
    tower = _TOWER | {
        "patch_size": PATCH_SIZE,
        "image_size": MAX_SIZE,
        "rope_theta": 1e4,
        "spatial_merge_size": 2,
    }
    tower |= {
        "mm_projector_id": "patch_merge",
        "add_pre_mm_projector_layer_norm": True,
        "adapter_bias": False,
    }
    sizes = {"dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 2, "n_kv_heads": 1, "head_dim": 32}
    rest = {
        "vocab_size": 2900,
        "norm_eps": 1e-5,
        "rope_theta": 1e4,
        "max_seq_len": 512,
        "vision_encoder": tower,
    }
    write_json(folder / "params.json", sizes | rest)


def noise(width, height, seed=0, mode="RGB"):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 4), dtype=np.uint8)
    return Image.fromarray(pixels).convert(mode)


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def part_for(content):
    """A message's part for an image, a file's bytes or text."""
    if isinstance(content, str):
        return {"type": "text", "text": content}
    file = content if isinstance(content, bytes) else file_of(content)
    return {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(file).decode()},
    }


def user(*contents):
    return {"role": "user", "content": list(map(part_for, contents))}


def official_prompt(folder, messages):
    tokenizer = MistralTokenizer.from_file(folder / "tekken.json")
    return tokenizer.encode_chat_completion(ChatCompletionRequest(messages=messages))


@torch.no_grad()
def reference_logprobs_after(model, prompt, made):
    """Of each of the tokens `made`, as transformers sees the prompt's images."""
    embeddings = model.get_input_embeddings()(torch.tensor([prompt.tokens + made[:-1]]))
    rows = []
    for image in prompt.images:
        pixels = torch.tensor(image, dtype=torch.float32)[None]
        rows += model.get_image_features(pixels, torch.tensor([pixels.shape[2:]])).pooler_output
    is_image = torch.tensor(prompt.tokens) == model.config.image_token_index
    embeddings[0, is_image.nonzero()[:, 0]] = torch.cat(rows)
    return model(inputs_embeds=embeddings).logits[0, len(prompt.tokens) - 1 :].log_softmax(-1).numpy()


def assert_sees_as(server, model, folder, messages, tolerance=5e-4):
    reply = server.ok(
        "/v1/chat/completions",
        messages=messages,
        temperature=0,
        max_tokens=4,
        ignore_eos=True,
        logprobs=True,
        return_token_ids=True,
    )
    prompt = official_prompt(folder, messages)
    assert reply["prompt_token_ids"] == prompt.tokens
    (choice,) = reply["choices"]
    expected = reference_logprobs_after(model, prompt, choice["token_ids"])
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    np.testing.assert_allclose(logprobs, expected[range(4), choice["token_ids"]], rtol=0, atol=tolerance)
    np.testing.assert_allclose(logprobs, expected.max(-1), rtol=0, atol=tolerance)
    return reply
