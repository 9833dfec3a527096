"""Corrects a Mistral tokenizer.json that was converted from tekken.json with another model's split pattern."""

from __future__ import annotations

import json
import logging
from pathlib import Path

from tokenizers import Regex, Tokenizer, pre_tokenizers

logger = logging.getLogger(__name__)

# The converter's default. It is Llama 3's pattern, and right for that vocabulary.
_WRONG_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Either shows Tekken's vocabulary. Fine-tunes rename control tokens, but byte 0 still comes after them all.
_TEKKEN_IDS = {"[INST]": 3, "Ā": 1000}


def correct_pattern(tokenizer: Tokenizer, file: Path, is_mistral: bool) -> None:
    """The vocabulary decides, since Mistral's weights are also published as other architectures."""
    steps = tokenizer.pre_tokenizer
    if steps is None or json.dumps(_WRONG_PATTERN).encode() not in steps.__getstate__():
        return
    if any(tokenizer.token_to_id(token) == token_id for token, token_id in _TEKKEN_IDS.items()):
        logger.warning(
            "%s has Mistral's vocabulary, with a split pattern that is known to be wrong for it. "
            "Using the pattern of Mistral's tekken.json.",
            file,
        )
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(_TEKKEN_PATTERN), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    elif is_mistral:
        logger.warning(
            "%s has a split pattern that is known to be wrong for Mistral's models. It is used as it is, since "
            "the vocabulary is not Mistral's. If the model came with a tekken.json, put that beside it.",
            file,
        )
