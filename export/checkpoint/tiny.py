"""Writes a tiny Llama with random weights, without torch or a download. `doctor --self-test` exports it."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers

_HIDDEN, _INTERMEDIATE, _LAYERS, _HEADS, _KV_HEADS, _HEAD_DIM = 256, 512, 2, 4, 2, 64


def write_tiny_checkpoint(folder: Path) -> None:
    folder.mkdir()
    tokenizer = _byte_tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "model_type": "llama",
        "hidden_size": _HIDDEN,
        "intermediate_size": _INTERMEDIATE,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "head_dim": _HEAD_DIM,
        "vocab_size": tokenizer.get_vocab_size(),
        "max_position_embeddings": 128,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))

    random = np.random.default_rng(0)
    tensors = {}
    for name, shape in _shapes(tokenizer.get_vocab_size()).items():
        noise = random.standard_normal(shape)
        # Each matrix keeps its input's scale, so that every one of them shows in the logits.
        values = 1 + noise / 4 if len(shape) == 1 else noise / np.sqrt(shape[1])
        tensors[f"{name}.weight"] = values.astype(np.float32)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


def _byte_tokenizer() -> tokenizers.Tokenizer:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {byte: index for index, byte in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def _shapes(vocab_size: int) -> dict[str, tuple[int, ...]]:
    layer = {
        "input_layernorm": (_HIDDEN,),
        "self_attn.q_proj": (_HEADS * _HEAD_DIM, _HIDDEN),
        "self_attn.k_proj": (_KV_HEADS * _HEAD_DIM, _HIDDEN),
        "self_attn.v_proj": (_KV_HEADS * _HEAD_DIM, _HIDDEN),
        "self_attn.o_proj": (_HIDDEN, _HEADS * _HEAD_DIM),
        "post_attention_layernorm": (_HIDDEN,),
        "mlp.gate_proj": (_INTERMEDIATE, _HIDDEN),
        "mlp.up_proj": (_INTERMEDIATE, _HIDDEN),
        "mlp.down_proj": (_HIDDEN, _INTERMEDIATE),
    }
    return {
        "model.embed_tokens": (vocab_size, _HIDDEN),
        **{
            f"model.layers.{index}.{name}": shape for index in range(_LAYERS) for name, shape in layer.items()
        },
        "model.norm": (_HIDDEN,),
        "lm_head": (vocab_size, _HIDDEN),
    }
