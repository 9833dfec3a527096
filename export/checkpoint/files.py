"""The files of a checkpoint's folder. It imports nothing heavy: cached starts use it too."""

from __future__ import annotations

import errno
import fnmatch
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...runtime.errors import EngineboxError
from ...runtime.lora.peft_config import ADAPTER_CONFIG

NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
MODELOPT_FILE = "hf_quant_config.json"
# sentence-transformers' own.
MODULES_FILE = "modules.json"
SENTENCE_FILE = "config_sentence_transformers.json"
TRANSFORMER_FILES = "sentence_*_config.json"
DENSE_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
DENSE_FILES = tuple(f"[0-9]*_Dense/{name}" for name in DENSE_WEIGHT_FILES)
CONFIG_FILES = (
    "config.json",
    "params.json",
    "generation_config.json",
    "tokenizer_config.json",
    MODELOPT_FILE,
    *PROCESSOR_FILES,
    MODULES_FILE,
    SENTENCE_FILE,
    TRANSFORMER_FILES,
    "[0-9]*_*/config.json",
)
# Patterns, in order of preference.
TEKKEN_FILES = ("tekken.json", "tekken_*.json")
SENTENCEPIECE_FILES = ("*tokenizer*.model.v[0-9]*", "tokenizer.model")
XLM_ROBERTA_FILE = "sentencepiece.bpe.model"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    XLM_ROBERTA_FILE,
    "chat_template.jinja",
    "chat_template.json",
    *TEKKEN_FILES,
    *SENTENCEPIECE_FILES,
    TOOL_TEMPLATE_FILE,
)
# Each with the config that describes it. A folder may hold several sets; the first that is whole is read.
WEIGHT_SETS = {
    "model.safetensors": "config.json",
    "model.safetensors.index.json": "config.json",
    "consolidated.safetensors": "params.json",
    "consolidated.safetensors.index.json": "params.json",
    "pytorch_model.bin": "config.json",
    "pytorch_model.bin.index.json": "config.json",
}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None
    folder: Path
    weight_files: tuple[Path, ...]
    tokenizer_folder: Path

    def files(self) -> list[Path]:
        """All that export may read."""
        small = matching(self.folder, CONFIG_FILES + DENSE_FILES) + matching(
            self.tokenizer_folder, TOKENIZER_FILES
        )
        return small + list(self.weight_files)


@dataclass(frozen=True)
class WeightSet:
    entry: str
    shards: list[str]
    missing: list[str]
    """Of the shards and the config."""


def config_file(folder: Path) -> Path:
    """config.json or params.json: the one that describes the weights that will be read."""
    weights = weights_in(folder)
    if weights and not weights.missing:
        return folder / WEIGHT_SETS[weights.entry]
    present = matching(folder, WEIGHT_SETS.values())
    if not present and (folder / ADAPTER_CONFIG).is_file():
        raise only_an_adapter(str(folder))
    if not present:
        raise EngineboxError(f"{folder} has no config.json or params.json. Name a checkpoint or a bundle.")
    return present[0]


def only_an_adapter(name: str) -> EngineboxError:
    return EngineboxError(
        f"{name} is an adapter, not a model. Name the model that it was trained on, and add "
        f"--enable-lora --lora-modules NAME={name}."
    )


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()]


def read_text(file: Path) -> str:
    """Every text file of a checkpoint is decoded here. A byte order mark is no part of the text."""
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise EngineboxError(f"Cannot read {file}: {error.strerror}. Check its permissions.") from None
    except UnicodeError as error:
        raise EngineboxError(
            f"{file} is not UTF-8 ({error}). Save it as UTF-8, or download it again."
        ) from None


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(file))
    except ValueError as error:
        raise EngineboxError(
            f"Cannot read {file} as JSON in UTF-8: {error}. Mend it, or download it again, with "
            "`hf download --force-download` or `git lfs pull`."
        ) from None
    if not isinstance(content, dict):
        raise EngineboxError(f"{file} must hold a JSON object. Mend it, or download it again.")
    return content


def no_weights(model: str, names: list[str]) -> EngineboxError:
    others = fnmatch.filter(names, "*.safetensors")
    if len(others) == 1 and "-of-" not in others[0]:
        return EngineboxError(
            f"{model} has {others[0]}, a name that is not read. If that is the whole model, rename it to "
            "model.safetensors in a local folder. If its settings are in a quantize_config.json, copy them "
            "into config.json as quantization_config, with their quant_method."
        )
    found = f" that can be read, only files such as {others[0]}" if others else ""
    return EngineboxError(f"{model} has no weights{found}. It needs one of: {', '.join(WEIGHT_SETS)}.")


def weights_in(folder: Path) -> WeightSet | None:
    try:
        return choose_weights(lambda name: (folder / name).is_file(), folder.joinpath)
    except OSError as error:
        raise EngineboxError(f"Cannot read {folder}: {error.strerror}. Check its permissions.") from None


def has_whole_weights(folder: Path) -> bool:
    weights = weights_in(folder)
    return bool(weights and not weights.missing)


def choose_weights(has: Callable[[str], bool], fetch: Callable[[str], Path]) -> WeightSet | None:
    """The first set that is whole, or else the first that is there in part."""
    partial = None
    for entry in filter(has, WEIGHT_SETS):
        shards = _shards(fetch(entry)) if entry.endswith(".index.json") else [entry]
        found = WeightSet(entry, shards, [name for name in (WEIGHT_SETS[entry], *shards) if not has(name)])
        if not found.missing:
            return found
        partial = partial or found
    return partial


def _shards(entry: Path) -> list[str]:
    weight_map = read_json(entry).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise EngineboxError(f"{entry} has no weight_map. Download the checkpoint again.")
    for shard in weight_map.values():
        if not isinstance(shard, str) or Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise EngineboxError(
                f"{entry} lists {shard!r}, which is no file inside the checkpoint. Use another checkpoint."
            )
    return sorted(set(weight_map.values()))
