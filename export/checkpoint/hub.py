"""Downloads the files that export needs from the Hugging Face hub, or finds them in its cache."""

from __future__ import annotations

import fnmatch
import glob
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ...runtime.errors import EngineboxError
from .files import NO_SPACE, WEIGHT_SETS, choose_weights, has_whole_weights, no_weights

if TYPE_CHECKING:
    from .config import ModelConfig

    DownloadCheck = Callable[[ModelConfig, "Download"], None]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Download:
    """The weights that are yet to come from the hub."""

    folder: Path
    size: int


def download_files(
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
    if copy is None or (with_weights and not has_whole_weights(copy.parent)):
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
        weights = choose_weights(available.__contains__, lambda index: snapshot([index]) / index)
        if weights is None and any(file in wanted for file in WEIGHT_SETS.values()):
            raise no_weights(name, candidates)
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
