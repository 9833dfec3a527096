"""Turns any tokenizer into one tokenizer.json and a chat template, which is all that serving knows."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import transformers

from ..runtime.bundle import CHAT_TEMPLATE, TOKENIZER
from ..runtime.errors import EngineboxError
from ..runtime.manifest import Vocabulary
from ..runtime.token_bytes import TokenSpelling
from .checkpoint import read_json
from .config import ModelConfig

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def export_tokenizer(source: Path, config: ModelConfig, bundle: Path) -> tuple[Vocabulary, int | None]:
    """Returns the manifest's entry and the tokenizer's own EOS id."""
    tokenizer = _load(source, config)
    backend = tokenizer.backend_tokenizer
    # Settings left over from training would cut or pad prompts.
    backend.no_truncation()
    backend.no_padding()
    serialised = backend.to_str()
    TokenSpelling(json.loads(serialised)["decoder"])  # refuse now what serving could not decode
    (bundle / TOKENIZER).write_bytes(serialised.encode())

    template = _chat_template(tokenizer, source)
    if template:
        (bundle / CHAT_TEMPLATE).write_bytes(template.encode())

    ids = backend.get_vocab(with_added_tokens=True)
    vocabulary = Vocabulary(
        token_count=min(max(ids.values()) + 1, config.spec.vocab_size),
        longest_token_chars=max(map(len, ids)),
        special_tokens={
            name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)
        },
    )
    return vocabulary, tokenizer.eos_token_id


def _load(source: Path, config: ModelConfig) -> Any:
    if not any((source / name).is_file() for name in _VOCABULARY_FILES):
        raise EngineboxError(
            f"{source} has no tokenizer: none of {', '.join(_VOCABULARY_FILES)}. Name one with --tokenizer."
        )
    for name in ("tokenizer.json", "tokenizer_config.json", "vocab.json"):
        if (source / name).is_file():
            read_json(source / name)  # transformers would not say which file is damaged
    hints = {} if (source / "config.json").is_file() else {"config": config.transformers_config}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False, **hints)
    except Exception as error:  # each tokenizer class fails in its own way
        reason = " ".join(str(error).split())
        raise EngineboxError(
            f"Cannot load the tokenizer in {source}: {reason} Name another with --tokenizer."
        ) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise EngineboxError(
            f"{type(tokenizer).__name__} cannot be written as a tokenizer.json. Name another with --tokenizer."
        )
    return tokenizer


def _chat_template(tokenizer: Any, source: Path) -> str | None:
    template = tokenizer.chat_template
    if isinstance(template, dict):
        return template.get("default")
    if template is None and (source / "chat_template.json").is_file():
        return read_json(source / "chat_template.json").get("chat_template")
    return template
