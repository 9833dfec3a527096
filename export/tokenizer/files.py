"""Chooses among a folder's vocabulary files, and loads the one that is chosen."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer

from ...runtime.errors import EngineboxError
from ..checkpoint.files import (
    SENTENCEPIECE_FILES,
    TEKKEN_FILES,
    XLM_ROBERTA_FILE,
    matching,
    read_json,
    read_text,
)
from .mistral_chat import sentencepiece_version
from .mistral_pattern import correct_pattern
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
_BYTE_LEVEL_FILES = (
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_ENCODER_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", XLM_ROBERTA_FILE)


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
            correct_pattern(ready.backend, folder / "tokenizer.json", is_mistral=True)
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
        correct_pattern(ready.backend, folder / "tokenizer.json", model_type in _MISTRAL_TYPES)
    return ready or _from_vocab_and_merges(folder, settings, model_type)


def load_encoder_tokenizer(folder: Path, model_config: transformers.PreTrainedConfig) -> LoadedTokenizer:
    """As transformers builds it. Its classes overrule tokenizer.json, with do_lower_case for one."""
    vocabularies = matching(folder, _ENCODER_VOCABULARIES)
    if not vocabularies:
        raise EngineboxError(
            f"{folder} has no tokenizer: none of {', '.join(_ENCODER_VOCABULARIES)}. Name one with --tokenizer."
        )
    text_files = matching(folder, ("tokenizer.json", "vocab.txt", *_BYTE_LEVEL_FILES))
    with _reading(vocabularies[0]), _decoded_copies(text_files) as copies:
        for file in matching(folder, [XLM_ROBERTA_FILE]):
            shutil.copy(file, copies)
        return _from_transformers(
            transformers.AutoTokenizer.from_pretrained(copies, config=model_config, trust_remote_code=False)
        )


def _has_own_tokens(converted: LoadedTokenizer, original: LoadedTokenizer) -> bool:
    """A fine-tune adds its tokens to tokenizer.json, and often leaves the original file beside it."""
    return any(
        original.backend.token_to_id(text) != token_id and not PLACEHOLDER.fullmatch(text)
        for text, token_id in converted.backend.get_vocab().items()
    )


def _from_json(file: Path) -> LoadedTokenizer:
    with _reading(file):
        return LoadedTokenizer(Tokenizer.from_str(read_text(file)))


def _from_tekken(file: Path) -> LoadedTokenizer:
    from transformers.integrations.mistral.tokenizer import MistralConverter

    with _reading(file), _decoded_copies([file]) as copies:
        version = read_json(file)["config"]["version"]
        backend = MistralConverter(str(copies / file.name)).converted()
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
    with _reading(folder / "merges.txt"), _decoded_copies(matching(folder, _BYTE_LEVEL_FILES)) as copies:
        return _from_transformers(getattr(transformers, class_name).from_pretrained(copies))


def _from_transformers(tokenizer: Any) -> LoadedTokenizer:
    named = {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
    return LoadedTokenizer(tokenizer.backend_tokenizer, named)


@contextlib.contextmanager
def _decoded_copies(files: Iterable[Path]) -> Iterator[Path]:
    """A folder for transformers, which opens files itself and would take a byte order mark for text."""
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            Path(folder, file.name).write_bytes(read_text(file).encode())
        yield Path(folder)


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
