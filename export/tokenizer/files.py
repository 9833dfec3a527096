"""Chooses among a folder's vocabulary files, and loads the one that is chosen."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders

from ...runtime.errors import EngineboxError
from ..checkpoint.config import read_config_file
from ..checkpoint.files import SENTENCEPIECE_FILES, TEKKEN_FILES, matching, read_json
from .mistral_chat import sentencepiece_version
from .sentencepiece import Marking, SentencePieceModel
from .settings import PLACEHOLDER, TokenizerSettings

_MISTRAL_TYPES = ("mistral", "ministral", "mistral3")
_TEKKEN_NAMES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}

# vocab.json and merges.txt do not say how text is split into words; the class does.
_BYTE_LEVEL_CLASSES = {
    "GPT2Tokenizer": (),
    "GPTNeoXTokenizer": ("gpt_neox", "mpt"),
    "Qwen2Tokenizer": ("qwen2", "qwen3"),
}


@dataclass
class LoadedTokenizer:
    backend: Tokenizer
    named_tokens: dict[str, str] = field(default_factory=dict)
    """What holds unless tokenizer_config.json says otherwise."""
    frames_prompts: bool = True
    """Whether the backend knows already if a prompt gets BOS and EOS."""
    mistral_version: str | None = None
    """Set where Mistral's chat format of that version suits the backend."""


def load_tokenizer(folder: Path, settings: TokenizerSettings, model_type: str) -> LoadedTokenizer:
    ready = _from_json(folder / "tokenizer.json") if (folder / "tokenizer.json").is_file() else None
    if tekken_files := matching(folder, TEKKEN_FILES):
        # Some of Mistral's tokenizer.json files split words by the wrong pattern.
        tekken = _from_tekken(tekken_files[0])
        if ready and _has_own_tokens(ready, tekken):
            return LoadedTokenizer(ready.backend, mistral_version=tekken.mistral_version)
        return tekken

    if model_files := matching(folder, SENTENCEPIECE_FILES):
        is_mistral = model_type in _MISTRAL_TYPES or model_files[0].suffix != ".model"
        needs_mistral_chat = is_mistral and settings.chat_template() is None
        if ready and not needs_mistral_chat:
            return ready
        pieces = _from_sentencepiece(model_files[0], settings, needs_mistral_chat)
        return ready if ready and _has_own_tokens(ready, pieces) else pieces

    if ready:
        _split_as_transformers_does(ready.backend, folder, settings)
    return ready or _from_vocab_and_merges(folder, settings, model_type)


def _split_as_transformers_does(backend: Tokenizer, folder: Path, settings: TokenizerSettings) -> None:
    """Its byte-level classes keep the file's vocabulary, and bring their own way of splitting words."""
    class_name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    if class_name in _BYTE_LEVEL_CLASSES and isinstance(backend.decoder, decoders.ByteLevel):
        with _reading(folder / "tokenizer_config.json"):
            theirs = transformers.AutoTokenizer.from_pretrained(
                folder, config=_config_in(folder), trust_remote_code=False
            ).backend_tokenizer
        backend.pre_tokenizer = theirs.pre_tokenizer


def _config_in(folder: Path) -> transformers.PreTrainedConfig | None:
    """AutoTokenizer picks its class by the config beside it, but cannot parse every published one itself."""
    try:
        config = read_config_file(folder / "config.json").transformers_config
    except EngineboxError:  # a --tokenizer folder may have no config, or that of any family
        return None
    config.name_or_path = str(folder)
    return config


def _has_own_tokens(converted: LoadedTokenizer, original: LoadedTokenizer) -> bool:
    """A fine-tune adds its tokens to tokenizer.json, and often leaves the original file beside it."""
    return any(
        original.backend.token_to_id(text) != token_id and not PLACEHOLDER.fullmatch(text)
        for text, token_id in converted.backend.get_vocab().items()
    )


def _from_json(file: Path) -> LoadedTokenizer:
    with _reading(file):
        return LoadedTokenizer(Tokenizer.from_file(str(file)))


def _from_tekken(file: Path) -> LoadedTokenizer:
    from transformers.integrations.mistral.tokenizer import MistralConverter

    with _reading(file):
        version = read_json(file)["config"]["version"]
        backend = MistralConverter(str(file)).converted()
    return LoadedTokenizer(backend, _TEKKEN_NAMES, frames_prompts=False, mistral_version=version)


def _from_sentencepiece(file: Path, settings: TokenizerSettings, needs_mistral_chat: bool) -> LoadedTokenizer:
    # mistral-common encodes each run of text alone. Other templates are written for what `legacy` says.
    marking: Marking = "every" if needs_mistral_chat or settings.get("legacy") else "first"
    with _reading(file):
        model = SentencePieceModel(file)
        backend = model.converted(marking if settings.get("add_prefix_space", True) else "never")
    version = sentencepiece_version(file, backend) if needs_mistral_chat else None
    return LoadedTokenizer(backend, model.named_tokens, frames_prompts=False, mistral_version=version)


def _from_vocab_and_merges(folder: Path, settings: TokenizerSettings, model_type: str) -> LoadedTokenizer:
    if not all((folder / name).is_file() for name in ("vocab.json", "merges.txt")):
        raise EngineboxError(
            f"{folder} has no tokenizer: no tokenizer.json, tokenizer.model, tekken.json, or vocab.json with "
            "merges.txt. Name one with --tokenizer."
        )
    usual = next(
        (name for name, types in _BYTE_LEVEL_CLASSES.items() if model_type in types), "GPT2Tokenizer"
    )
    class_name = settings.get("tokenizer_class", usual).removesuffix("Fast")
    if class_name not in _BYTE_LEVEL_CLASSES:
        raise EngineboxError(
            f"{folder / 'tokenizer_config.json'} has tokenizer_class {class_name}, which needs a tokenizer.json. "
            "Add one, or name another tokenizer with --tokenizer."
        )
    read_json(folder / "vocab.json")  # transformers would not say which of the two is damaged
    with _reading(folder / "merges.txt"):
        tokenizer = getattr(transformers, class_name).from_pretrained(folder)
    named = {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
    return LoadedTokenizer(tokenizer.backend_tokenizer, named)


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except EngineboxError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        reason = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:200]
        raise EngineboxError(
            f"Cannot read {file}: {reason}. Download it again, or name another tokenizer with --tokenizer."
        ) from None
