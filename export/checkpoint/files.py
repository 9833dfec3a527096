"""Finds a checkpoint's files, on disk or on the hub. It imports nothing heavy: cached starts use it too."""

from __future__ import annotations

import errno
import fnmatch
import glob
import json
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...runtime.errors import EngineboxError

if TYPE_CHECKING:
    from .config import ModelConfig

    DownloadCheck = Callable[[ModelConfig, "Download"], None]

logger = logging.getLogger(__name__)

NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
CONFIG_FILES = ("config.json", "params.json", "generation_config.json", *PROCESSOR_FILES)
# Patterns, in order of preference.
TEKKEN_FILES = ("tekken.json", "tekken_*.json")
SENTENCEPIECE_FILES = ("*tokenizer*.model.v[0-9]*", "tokenizer.model")
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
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
        small = matching(self.folder, CONFIG_FILES) + matching(self.tokenizer_folder, TOKENIZER_FILES)
        return small + list(self.weight_files)


@dataclass(frozen=True)
class Download:
    """The weights that are yet to come from the hub."""

    folder: Path
    size: int


@dataclass(frozen=True)
class _WeightSet:
    entry: str
    shards: list[str]
    missing: list[str]
    """Of the shards and the config."""


def locate(
    model: str,
    revision: str | None = None,
    download_dir: str | None = None,
    tokenizer: str | None = None,
    before_download: DownloadCheck | None = None,
) -> Checkpoint:
    """`before_download` may refuse a hub model whose config has arrived, and whose weights have not."""
    folder = _local_folder(model)
    if folder and revision:
        raise EngineboxError(f"--revision is for hub names, and {model} is a folder. Drop it.")
    if folder:
        name = folder.name
    else:
        name = model
        folder = _download(
            model,
            revision,
            download_dir,
            CONFIG_FILES + TOKENIZER_FILES,
            with_weights=True,
            check=before_download,
        )
        revision = folder.name  # the hub's cache names a snapshot by its commit

    config_file(folder)  # with no config either, it is no checkpoint at all
    weights = _weights_in(folder)
    if weights is None:
        raise _no_weights(model, [file.name for file in matching(folder, ["*"])])
    if weights.missing:
        raise EngineboxError(
            f"{folder / weights.missing[0]} is missing, though {weights.entry} needs it. "
            "Download the checkpoint again."
        )

    tokenizer_folder = folder
    if tokenizer:
        tokenizer_folder = _local_folder(tokenizer) or _download(
            tokenizer, None, download_dir, TOKENIZER_FILES
        )
    weight_files = tuple(folder / shard for shard in weights.shards)
    return Checkpoint(name, revision, folder, weight_files, tokenizer_folder)


def locate_config(model: str, revision: str | None, download_dir: str | None) -> Path:
    """A folder with the checkpoint's config, and perhaps no more."""
    return _local_folder(model) or _download(model, revision, download_dir, CONFIG_FILES)


def config_file(folder: Path) -> Path:
    """config.json or params.json: the one that describes the weights that will be read."""
    weights = _weights_in(folder)
    if weights and not weights.missing:
        return folder / WEIGHT_SETS[weights.entry]
    present = matching(folder, WEIGHT_SETS.values())
    if not present:
        raise EngineboxError(f"{folder} has no config.json or params.json. Name a checkpoint or a bundle.")
    return present[0]


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()]


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise EngineboxError(f"Cannot read {file}: {error}. Mend it, or download it again.") from None
    if not isinstance(content, dict):
        raise EngineboxError(f"{file} must hold a JSON object. Mend it, or download it again.")
    return content


def _local_folder(model: str) -> Path | None:
    path = Path(os.path.expanduser(model))
    if model and os.path.isdir(path):
        return path.resolve()
    if os.path.isfile(path):
        raise EngineboxError(f"{model} is a file. Name the folder that holds it.")
    if model.startswith((".", "/", "~")) or model.count("/") > 1 or not model:
        raise EngineboxError(f"There is no folder '{model}'. Name a folder, or a hub model as owner/name.")
    return None


def _no_weights(model: str, names: list[str]) -> EngineboxError:
    others = fnmatch.filter(names, "*.safetensors")
    if len(others) == 1 and "-of-" not in others[0]:
        return EngineboxError(
            f"{model} has {others[0]}, a name that is not read. If that is the whole model, rename it to "
            "model.safetensors in a local folder. A quantised one needs a quantization_config in config.json."
        )
    found = f" that can be read, only files such as {others[0]}" if others else ""
    return EngineboxError(f"{model} has no weights{found}. It needs one of: {', '.join(WEIGHT_SETS)}.")


def _weights_in(folder: Path) -> _WeightSet | None:
    try:
        return _choose_weights(lambda name: (folder / name).is_file(), folder.joinpath)
    except OSError as error:
        raise EngineboxError(f"Cannot read {folder}: {error.strerror}. Check its permissions.") from None


def _has_whole_weights(folder: Path) -> bool:
    weights = _weights_in(folder)
    return bool(weights and not weights.missing)


def _choose_weights(has: Callable[[str], bool], fetch: Callable[[str], Path]) -> _WeightSet | None:
    """The first set that is whole, or else the first that is there in part."""
    partial = None
    for entry in filter(has, WEIGHT_SETS):
        shards = _shards(fetch(entry)) if entry.endswith(".index.json") else [entry]
        found = _WeightSet(entry, shards, [name for name in (WEIGHT_SETS[entry], *shards) if not has(name)])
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
            raise EngineboxError(f"{entry} lists {shard!r}, which is no file inside the checkpoint.")
    return sorted(set(weight_map.values()))


def _download(
    name: str,
    revision: str | None,
    cache: str | None,
    patterns: tuple[str, ...],
    with_weights: bool = False,
    check: DownloadCheck | None = None,
) -> Path:
    from huggingface_hub import errors

    try:
        return _fetch(name, revision, cache, patterns, with_weights, check)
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
        if getattr(error, "errno", None) in NO_SPACE or "No space left" in reason:
            raise EngineboxError(
                f"There is no room to download {name}. Free some space, or name another disk with --download-dir."
            ) from None

    copies = (_cached(name, revision, cache, file) for file in patterns)
    copy = next(filter(None, copies), None)
    if copy is None or (with_weights and not _has_whole_weights(copy.parent)):
        raise EngineboxError(
            f"{name} is no folder, and downloading it failed ({reason}). "
            "Check the spelling, HF_TOKEN and the network, or name a local folder."
        )
    logger.warning("The hub did not answer (%s). Using the copy of %s downloaded earlier.", reason, name)
    return copy.parent


def _fetch(
    name: str,
    revision: str | None,
    cache: str | None,
    patterns: tuple[str, ...],
    with_weights: bool,
    check: DownloadCheck | None,
) -> Path:
    import huggingface_hub as hub

    info = hub.model_info(name, revision=revision)
    available = [file.rfilename for file in info.siblings or []]

    def cached_folder(files: list[str]) -> Path | None:
        copies = [_cached(name, revision, cache, file) for file in files]
        is_current = copies[0] and copies[0].parent.name == info.sha and all(copies)
        return copies[0].parent if copies[0] and is_current else None

    def snapshot(files: list[str]) -> Path:
        # The client would draw its progress bars even with nothing to download.
        if folder := cached_folder(files):
            return folder
        exactly = [glob.escape(file) for file in files]
        return Path(hub.snapshot_download(name, revision=revision, cache_dir=cache, allow_patterns=exactly))

    candidates = [file for file in available if "/" not in file or file in patterns]
    wanted = [file for pattern in patterns for file in fnmatch.filter(candidates, pattern)]
    if not wanted:
        raise EngineboxError(
            f"{name} has no {patterns[0]}. Name a checkpoint in Hugging Face's or Mistral's layout."
        )
    weights = None
    if with_weights:
        weights = _choose_weights(available.__contains__, lambda index: snapshot([index]) / index)
        if weights is None and any(file in wanted for file in WEIGHT_SETS.values()):
            raise _no_weights(name, candidates)
    folder = snapshot(wanted)
    if weights is None or weights.missing or cached_folder(wanted + weights.shards):
        return folder

    from .config import read_config_file

    config = read_config_file(folder / WEIGHT_SETS[weights.entry])  # refuse the model before gigabytes arrive
    if check and (download := _pending_download(name, folder, weights.shards)):
        check(config, download)
    return snapshot(wanted + weights.shards)


def _pending_download(name: str, snapshot: Path, shards: list[str]) -> Download | None:
    """None if the cache has every shard, as it does when a new commit has left the weights alone."""
    import huggingface_hub as hub

    model_folder = snapshot.parents[1]  # CACHE/MODEL/snapshots/COMMIT
    urls = [hub.hf_hub_url(name, shard, revision=snapshot.name) for shard in shards]
    files = [hub.get_hf_file_metadata(url) for url in urls]
    absent = [file for file in files if not (model_folder / "blobs" / str(file.etag)).exists()]
    return Download(model_folder.parent, sum(file.size or 0 for file in absent)) if absent else None


def _cached(name: str, revision: str | None, cache: str | None, file: str) -> Path | None:
    import huggingface_hub as hub

    copy = hub.try_to_load_from_cache(name, file, cache_dir=cache, revision=revision)
    return Path(copy) if isinstance(copy, str) else None
