"""Finds a checkpoint's files, on disk or on the hub. It imports nothing heavy: cached starts use it too."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..runtime.errors import EngineboxError

logger = logging.getLogger(__name__)

CONFIG_FILES = ("config.json", "generation_config.json")
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
# In order of preference. A folder may hold several sets; only the first is read.
WEIGHT_SETS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None
    folder: Path
    weight_files: tuple[Path, ...]
    tokenizer_folder: Path

    def files(self) -> list[Path]:
        """All that export may read."""
        small = [self.folder / name for name in CONFIG_FILES]
        small += [self.tokenizer_folder / name for name in TOKENIZER_FILES]
        return [path for path in small if path.is_file()] + list(self.weight_files)


def locate(
    model: str, revision: str | None = None, download_dir: str | None = None, tokenizer: str | None = None
) -> Checkpoint:
    folder = _local_folder(model)
    if folder and revision:
        raise EngineboxError(f"--revision is for hub names, and {model} is a folder. Drop it.")
    if folder:
        name = folder.name
    else:
        name = model
        folder = _download(model, revision, download_dir, _model_files)
        revision = folder.name  # the hub's cache names a snapshot by its commit

    if not (folder / "config.json").is_file():
        raise EngineboxError(f"{model} has no config.json. Name a Hugging Face checkpoint or a bundle.")
    entry = _weight_entry([path.name for path in folder.iterdir()])
    if entry is None:
        raise EngineboxError(f"{model} has no weights. It needs one of: {', '.join(WEIGHT_SETS)}.")
    weight_files = tuple(folder / shard for shard in _shards(folder / entry))
    for file in weight_files:
        if not file.is_file():
            raise EngineboxError(
                f"{file} is missing, though {entry} lists it. Download the checkpoint again."
            )

    tokenizer_folder = folder
    if tokenizer:
        tokenizer_folder = _local_folder(tokenizer) or _download(
            tokenizer, None, download_dir, lambda _: ["config.json", *TOKENIZER_FILES]
        )
    return Checkpoint(name, revision, folder, weight_files, tokenizer_folder)


def locate_config(model: str, revision: str | None, download_dir: str | None) -> Path:
    """A folder with the checkpoint's config, and perhaps no more."""
    return _local_folder(model) or _download(model, revision, download_dir, lambda _: list(CONFIG_FILES))


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise EngineboxError(f"Cannot read {file}: {error}. Mend it, or download it again.") from None
    if not isinstance(content, dict):
        raise EngineboxError(f"{file} must hold a JSON object. Mend it, or download it again.")
    return content


def _local_folder(model: str) -> Path | None:
    path = Path(model).expanduser()
    if model and path.is_dir():
        return path.resolve()
    if path.is_file():
        raise EngineboxError(f"{model} is a file. Name the folder that holds it.")
    if model.startswith((".", "/", "~")) or model.count("/") > 1 or not model:
        raise EngineboxError(f"There is no folder '{model}'. Name a folder, or a hub model as owner/name.")
    return None


def _weight_entry(names: Collection[str]) -> str | None:
    return next((name for name in WEIGHT_SETS if name in names), None)


def _shards(entry: Path) -> list[str]:
    if not entry.name.endswith(".index.json"):
        return [entry.name]
    weight_map = read_json(entry).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise EngineboxError(f"{entry} has no weight_map. Download the checkpoint again.")
    for shard in weight_map.values():
        if not isinstance(shard, str) or Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise EngineboxError(f"{entry} lists {shard!r}, which is no file inside the checkpoint.")
    return sorted(set(weight_map.values()))


def _model_files(available: Collection[str]) -> list[str]:
    entry = _weight_entry(available)
    return [*CONFIG_FILES, *TOKENIZER_FILES, *([entry] if entry else [])]


def _download(
    name: str, revision: str | None, download_dir: str | None, choose: Callable[[Collection[str]], list[str]]
) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    def snapshot(**options: Any) -> Path:
        return Path(hub.snapshot_download(name, revision=revision, cache_dir=download_dir, **options))

    try:
        wanted = choose([file.rfilename for file in hub.model_info(name, revision=revision).siblings or []])
        folder = snapshot(allow_patterns=wanted)
        if wanted[-1].endswith(".index.json"):
            folder = snapshot(allow_patterns=_shards(folder / wanted[-1]))
        return folder
    except errors.GatedRepoError:
        raise EngineboxError(
            f"{name} is gated. Ask for access at https://huggingface.co/{name}, then set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise EngineboxError(f"{name} has no revision {revision}. Check --revision.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise EngineboxError(
            f"{name} is neither a folder nor a model on the hub. Check the spelling; a private model needs HF_TOKEN."
        ) from None
    except EngineboxError:
        raise
    except Exception as error:  # the hub's HTTP client has changed, and its errors with it
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]

    copy = hub.try_to_load_from_cache(name, "config.json", cache_dir=download_dir, revision=revision)
    if not isinstance(copy, str):
        raise EngineboxError(
            f"{name} is no folder, and downloading it failed ({reason}). "
            "Check the spelling, HF_TOKEN and the network, or name a local folder."
        )
    logger.warning("The hub did not answer (%s). Using the copy of %s downloaded earlier.", reason, name)
    return Path(copy).parent
