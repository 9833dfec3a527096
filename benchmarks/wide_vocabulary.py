"""A bundle with next to no weights and a vocabulary of any size, for timing the host's side of sampling."""

import json
import random
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

from enginebox.export import export

POSITIONS = 8192
_LONGEST_PIECE = 6


def write_bundle(folder, tokenizer_name, size):
    source = Path(snapshot_download(tokenizer_name, allow_patterns=["tokenizer*.json"]))
    checkpoint = folder / "checkpoint"
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=size, max_position_embeddings=POSITIONS, **sizes)
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(checkpoint)

    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    _grow(tokenizer["model"]["vocab"], size)
    (checkpoint / "tokenizer.json").write_text(json.dumps(tokenizer))
    (checkpoint / "tokenizer_config.json").write_bytes((source / "tokenizer_config.json").read_bytes())
    return export(checkpoint, folder / "bundle", target="cpu")


def _grow(vocabulary, size):
    """Joins pairs of tokens, as more merges would, so that a grammar walks a tree of a realistic shape."""
    pieces = [token for token in vocabulary if len(token) <= _LONGEST_PIECE]
    choose = random.Random(0).choice
    while len(vocabulary) < size:
        vocabulary.setdefault(choose(pieces) + choose(pieces), len(vocabulary))
