"""What the small files beside a vocabulary add to it: named tokens, added tokens and a chat template."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from ...runtime.errors import EngineboxError
from ..checkpoint.files import TOOL_TEMPLATE_FILE, read_json, read_text

# Mistral's files give spare ids these names, and its converted files do not always agree on which are spare.
PLACEHOLDER = re.compile(r"<SPECIAL_\d+>|\[control_\d+\]")


class TokenizerSettings:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._values = self._read("tokenizer_config.json")
        if "added_tokens_decoder" not in self._values:  # which took the place of this file
            self._values |= self._read("special_tokens_map.json")

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(key)
        return default if value is None else value

    def chat_template(self) -> str | None:
        files = {"default": "chat_template.jinja", "tool_use": TOOL_TEMPLATE_FILE}
        templates = {
            name: read_text(self._folder / file)
            for name, file in files.items()
            if (self._folder / file).is_file()
        }
        return _joined(templates if "default" in templates else self._templates_in_json() | templates)

    def named_tokens(self, defaults: Mapping[str, str]) -> dict[str, str]:
        """Such as `bos_token`. A null takes a default away."""
        extra = self.get("extra_special_tokens")
        stated = self._values | (extra if isinstance(extra, dict) else {})
        named = {**defaults, **{key: _text(value) for key, value in stated.items() if key.endswith("_token")}}
        return {name: text for name, text in named.items() if text}

    def add_tokens_to(self, tokenizer: Tokenizer) -> None:
        known = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
        numbered = {
            token_id: entry
            for token_id, entry in sorted(self._numbered_tokens(known).items())
            if not PLACEHOLDER.fullmatch(entry["content"])
        }
        tokenizer.add_tokens([_added(entry, known.get(entry["content"])) for entry in numbered.values()])
        for token_id, entry in numbered.items():
            if (actual := tokenizer.token_to_id(entry["content"])) != token_id:
                raise EngineboxError(
                    f"In {self._folder}, tokenizer_config.json or added_tokens.json gives {entry['content']} the "
                    f"id {token_id}, but the vocabulary gives it {actual}. Mend it, or use --tokenizer."
                )

        present = {*known, *(entry["content"] for entry in numbered.values())}
        special = [text for text in self._special_texts() if text not in present]
        tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in special])

    def frame_prompts(self, tokenizer: Tokenizer, named: Mapping[str, str]) -> None:
        """For a vocabulary file that cannot itself say whether a prompt gets BOS and EOS."""
        before = [named["bos_token"]] if self.get("add_bos_token", True) and "bos_token" in named else []
        after = [named["eos_token"]] if self.get("add_eos_token", False) and "eos_token" in named else []
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[*before, "$A", *after],
            special_tokens=[(text, tokenizer.token_to_id(text)) for text in {*before, *after}],
        )

    def _templates_in_json(self) -> dict[str, str]:
        stated = self.get("chat_template") or self._read("chat_template.json").get("chat_template") or {}
        if isinstance(stated, list):
            stated = {entry["name"]: entry["template"] for entry in stated}
        templates = stated if isinstance(stated, dict) else {"default": stated}
        if not all(isinstance(template, str) for template in templates.values()):
            raise TypeError("chat_template must be text, or a list of named templates")
        return templates

    def _numbered_tokens(self, known: Mapping[str, AddedToken]) -> dict[int, dict[str, Any]]:
        if "added_tokens_decoder" in self._values:
            return {int(token_id): entry for token_id, entry in self.get("added_tokens_decoder", {}).items()}
        special = self._special_texts()
        return {
            token_id: {"content": text, "special": text in special}
            for text, token_id in self._read("added_tokens.json").items()
            if text not in known
        }

    def _special_texts(self) -> list[str]:
        listed = [*self.named_tokens({}).values()]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            if isinstance(self.get(key), list):
                listed += map(_text, self.get(key))
        return [text for text in listed if text and not PLACEHOLDER.fullmatch(text)]

    def _read(self, name: str) -> dict[str, Any]:
        file = self._folder / name
        return read_json(file) if file.is_file() else {}


def _text(token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _added(entry: Mapping[str, Any], known: AddedToken | None) -> AddedToken:
    flags = {flag: entry.get(flag, False) for flag in ("special", "lstrip", "rstrip", "single_word")}
    # Normalising would put a word marker before the token, which then matches only after a space.
    return AddedToken(entry["content"], normalized=bool(known and known.normalized), **flags)


def _joined(templates: Mapping[str, str]) -> str | None:
    """A bundle has one template, so the choice that transformers makes between two goes inside it."""
    default, with_tools = templates.get("default"), templates.get("tool_use")
    if default is None or with_tools is None:
        return default or with_tools
    return "{% if tools %}\n" + with_tools + "{% else %}\n" + default + "{% endif %}"
