"""Mistral's chat format, which its checkpoints leave to the mistral-common library, as a chat template."""

from __future__ import annotations

import logging
import re
from pathlib import Path

from tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_TEMPLATES = Path(__file__).parent / "templates"
_VERSIONS = ("v1", "v2", "v3", "v7", "v11", "v13")


def mistral_template(version: str) -> str | None:
    if version not in _VERSIONS:
        logger.warning(
            "The checkpoint has no chat template, and Mistral's format %s is not built in. "
            "For chat, serve it with --chat-template.",
            version,
        )
        return None
    number = int(version[1:])
    calls = "mistral_calls_by_name.jinja" if number >= 11 else "mistral_calls_as_list.jinja"
    parts = [(_TEMPLATES / name).read_text(encoding="utf-8") for name in (calls, "mistral.jinja")]
    return "\n".join([f"{{% set version = {number} %}}", *parts])


def sentencepiece_version(file: Path, tokenizer: Tokenizer) -> str:
    """From a name such as tokenizer.model.v3, or else from the control tokens that each version brought."""
    if named := re.match(r"\.(v\d+)", file.suffix):
        return named[1]
    if tokenizer.token_to_id("[SYSTEM_PROMPT]") is not None:
        return "v7"
    return "v1" if tokenizer.token_to_id("[INST]") is None else "v3"
