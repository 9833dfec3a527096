"""Tiny checkpoints with random weights, written by transformers. Nothing is downloaded."""

import functools
import json

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCAB_SIZE = 400
BOS, EOS = 0, 1

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn|>{{ message.role }}\n{{ message.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

_TRAINING_TEXT = """
A harbour town wakes early. The boats go out before the light, and the gulls follow them past the wall.
When the tide turns, the crews bring in their nets, count the catch and argue about tomorrow's weather.
The baker opens at six; the school bell rings at nine; the ferry leaves whenever its captain is ready.
user assistant system: what is the answer? Die Straße ist naß. 港口的早晨很安静。
"""

# Sizes that are no multiple of a panel or a vector, so that every ragged edge is exercised.
_LLAMA = {
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
}
_GPT = {"hidden_size": 72, "num_hidden_layers": 2, "num_attention_heads": 6, "max_position_embeddings": 256}
GRANITE_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
    "rms_norm_eps": 0.01,
}
MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 20,
}

SETTINGS = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 20},
    "ministral": _LLAMA | {"sliding_window": 20, "layer_types": ["full_attention", "sliding_attention"]},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "granite": _LLAMA | GRANITE_MULTIPLIERS,
    "smollm3": _LLAMA | {"no_rope_layer_interval": 2},
    "ministral3": _LLAMA | {"rope_parameters": MINISTRAL3_ROPE},
    "qwen3_5_text": _LLAMA | DELTA_NET,
    "phi3": {name: value for name, value in _LLAMA.items() if name != "head_dim"},
    "gemma2": _LLAMA | {"sliding_window": 20, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 10},
    "gemma3_text": _LLAMA | {"sliding_window": 20, "sliding_window_pattern": 2, "query_pre_attn_scalar": 10},
    "gemma4_text": _LLAMA
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 20,
    }
    | {"global_head_dim": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": VOCAB_SIZE},
    "gpt2": {"n_embd": 72, "n_layer": 2, "n_head": 6, "n_positions": 256},
    "gpt_neox": _GPT | {"hidden_size": 96, "intermediate_size": 104},
    "opt": _GPT | {"ffn_dim": 104},
    "bloom": {"hidden_size": 72, "n_layer": 2, "n_head": 6},
    "mpt": {"d_model": 72, "n_layers": 2, "n_heads": 6, "max_seq_len": 256},
}

_FEW_EXPERTS = _LLAMA | {"intermediate_size": 40, "num_local_experts": 6, "num_experts_per_tok": 2}
_NARROW_EXPERTS = _LLAMA | {"moe_intermediate_size": 40, "num_experts_per_tok": 3}
MIXTURES = {
    "mixtral": _FEW_EXPERTS | {"sliding_window": 20},
    "qwen3_moe": _NARROW_EXPERTS | {"num_experts": 6, "mlp_only_layers": [1]},
    "granitemoe": _FEW_EXPERTS | GRANITE_MULTIPLIERS,
    "glm4_moe": _NARROW_EXPERTS
    | {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}
    | {"use_qk_norm": True, "attention_bias": True},
    "gpt_oss": _FEW_EXPERTS | {"sliding_window": 20, "swiglu_limit": 1.0, "max_position_embeddings": 131072},
}
# What turns gemma4_text's settings into those of the 26B-A4B.
GEMMA4_EXPERTS = (
    {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "hidden_size": 96}
    | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 5.0}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
)


@functools.cache
def tiny_tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|begin|>", "<|end|>", "<|turn|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([_TRAINING_TEXT], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|begin|>", eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    )


def randomised(model):
    """Norms and biases too: ones and zeros would hide a tensor that went to the wrong place."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(parameter + noise / 4 if parameter.ndim == 1 else noise / 7)
            if name.endswith(
                "A_log"
            ):  # as it is initialised, a recurrent head forgets nearly all at every token
                parameter.copy_(torch.linspace(-5, 1, len(parameter)))
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.copy_(torch.randn(buffer.shape, generator=generator) / 4)
            if name.endswith("layer_scalar"):
                buffer.copy_(torch.randint(4, 12, (1,), generator=generator) / 8)
    return model.eval()


def tiny_model(model_type="llama", **changes):
    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    config = transformers.AutoConfig.for_model(
        model_type, **(ids | (SETTINGS | MIXTURES)[model_type] | changes)
    )
    return randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def save_checkpoint(folder, model_type="llama", dtype=torch.float32, with_tokenizer=True, **changes):
    """Returns the model in float32, with exactly the values that were stored in `dtype`."""
    model = tiny_model(model_type, **changes)
    for parameter in model.parameters():  # not `model.to`, which would round the rotary frequencies too
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder)
    if with_tokenizer:
        tiny_tokenizer().save_pretrained(folder)
    return model.float()


def save_published(folder, model_type, settings):
    """With config.json exactly as given, where transformers would write it in its own newest form."""
    stored = json.dumps({"model_type": model_type, "vocab_size": VOCAB_SIZE, "pad_token_id": 1} | settings)
    (folder / "config.json").write_text(stored)
    has_vision = "vision_config" in settings
    auto = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.from_pretrained(folder)
    model = randomised(auto.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(stored)
    (folder / "generation_config.json").unlink()
    return model


def random_ids(length, seed=0):
    return torch.randint(3, VOCAB_SIZE, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(folder, change):
    """Replaces the checkpoint's tensors with `change(tensors)`."""
    file = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in change(load_file(file)).items()}, file)


def save_shards(folder, tensors, entry, save):
    """Two shards, with neighbouring tensors in different ones, and the index that `entry` names."""
    stem, suffix = entry.split(".")
    shard_of = {name: f"{stem}-{index % 2 + 1:05}-of-00002.{suffix}" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save({name: tensors[name] for name in tensors if shard_of[name] == shard}, folder / shard)
    (folder / f"{entry}.index.json").write_text(json.dumps({"weight_map": shard_of}))
