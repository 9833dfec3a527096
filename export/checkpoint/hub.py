"""Downloads the files that export needs from the Hugging Face hub. If that fails, an earlier download serves."""

from __future__ import annotations

import fnmatch
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing import TimeoutError as NotReady
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...runtime.bundle.bundle import MANIFEST, Bundle
from ...runtime.errors import EngineboxError
from ...runtime.lora.peft_config import ADAPTER_CONFIG
from ..options import ExportOptions
from .files import NO_SPACE, WEIGHT_SETS, choose_weights, matching, no_weights, only_an_adapter
from .hub_cache import CachedModel

if TYPE_CHECKING:
    from .config import ModelConfig

    DownloadCheck = Callable[[ModelConfig, "Download"], None]

logger = logging.getLogger(__name__)


class _Patience(NamedTuple):
    """For how many seconds the hub may send nothing."""

    answer: float
    files: float


_PATIENCE_WITH_COPY = _Patience(10, 30)
_PATIENCE_WITHOUT_COPY = _Patience(60, 1800)  # which leaves time for the client's own retries
_PARALLEL_REQUESTS = 8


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
    options: ExportOptions | None = None,
) -> Path:
    """If `patterns` has the manifest, the repository may hold a bundle. Its weights are then all its files."""
    cached = CachedModel(name, revision, cache)
    copy = cached.whole_snapshot() if with_weights else cached.current_snapshot()
    if copy and not matching(copy, patterns):
        copy = None
    try:
        repository = _Repository(
            name, revision, cached, _PATIENCE_WITH_COPY if copy else _PATIENCE_WITHOUT_COPY
        )
        if MANIFEST in patterns and repository.holds_bundle:
            _fetch_bundle(repository, with_weights)
        else:
            _fetch(
                repository,
                tuple(each for each in patterns if each != MANIFEST),
                with_weights,
                check,
                options,
            )
    except Exception as error:  # the hub's HTTP client has changed, and its errors with it
        if copy is None:
            raise _explained(error, name, revision) from None
        logger.warning(
            "Cannot update %s from the hub (%s). Using commit %s, downloaded earlier.",
            name,
            _reason(error),
            copy.name,
        )
        return copy
    # Only now, so that a failed update leaves the earlier download in place.
    cached.record(repository.folder)
    return repository.folder


class _Repository:
    """The commit that a revision stands for on the hub."""

    def __init__(self, name: str, revision: str | None, cached: CachedModel, patience: _Patience) -> None:
        from huggingface_hub import model_info

        self.name = name
        self._cached = cached
        self._patience = patience
        (info,) = self._each(functools.partial(model_info, revision=revision), [name], patience.answer)
        self.folder = cached.snapshot(info.sha)
        self.files: list[str] = [file.rfilename for file in info.siblings or []]

    @property
    def holds_bundle(self) -> bool:
        """A checkpoint may ship a manifest.json of its own."""
        return MANIFEST in self.files and not any(config in self.files for config in WEIGHT_SETS.values())

    def lacking(self, files: list[str]) -> list[str]:
        return [file for file in files if not (self.folder / file).is_file()]

    def download(self, files: list[str]) -> Path:
        from huggingface_hub import hf_hub_download

        def download_one(file: str) -> None:
            hf_hub_download(self.name, file, revision=self.folder.name, cache_dir=self._cached.cache)

        self._each(download_one, self.lacking(files), self._patience.files)
        return self.folder

    def pending(self, files: list[str]) -> Download | None:
        """None if the cache has them all, as it does when a new commit has left the weights alone."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        def absent_bytes(file: str) -> int:
            try:
                stored = get_hf_file_metadata(hf_hub_url(self.name, file, revision=self.folder.name))
            except (
                Exception
            ):  # the size is only a forecast; the download tries again, and reports its own errors
                return 0
            return 0 if self._cached.has_blob(stored.etag) else stored.size or 0

        size = sum(self._each(absent_bytes, self.lacking(files), self._patience.answer))
        return Download(self._cached.cache, size) if size else None

    def _each(self, request: Callable[[str], Any], items: Sequence[str], seconds: float) -> list[Any]:
        """The results, in any order. It gives up once neither a result nor a byte has come for `seconds`.

        Some of the client's requests have no timeout, and others are retried for minutes. So they run in
        daemon threads, which can be left behind.
        """
        if not items:
            return []
        results: list[Any] = []
        with ThreadPool(min(len(items), _PARALLEL_REQUESTS)) as pool:
            answers = pool.imap_unordered(request, items)
            while len(results) < len(items):
                received = self._cached.blob_bytes()
                try:
                    results.append(answers.next(seconds))
                except NotReady:
                    if self._cached.blob_bytes() == received:
                        raise TimeoutError(f"it sent nothing for {seconds:.0f} s") from None
        return results


def _fetch_bundle(repository: _Repository, with_files: bool) -> None:
    files = list(Bundle.read(repository.download([MANIFEST])).manifest.files)
    if absent := [file for file in files if file not in repository.files]:
        raise EngineboxError(
            f"On the hub, the bundle {repository.name} lacks {absent[0]}. Upload all of its folder again."
        )
    if with_files:
        repository.download(files)


def _fetch(
    repository: _Repository,
    patterns: tuple[str, ...],
    with_weights: bool,
    check: DownloadCheck | None,
    options: ExportOptions | None,
) -> None:
    name = repository.name
    wanted = sorted({file for file in repository.files for pattern in patterns if _matches(file, pattern)})
    if not wanted or (with_weights and not any(config in wanted for config in WEIGHT_SETS.values())):
        if ADAPTER_CONFIG in repository.files:
            raise only_an_adapter(name)
        kind = (
            "a PEFT adapter"
            if ADAPTER_CONFIG in patterns
            else "a checkpoint in Hugging Face's or Mistral's layout"
        )
        raise EngineboxError(f"{name} has no {patterns[0]}. Name {kind}.")
    if not with_weights:
        repository.download(wanted)
        return

    weights = choose_weights(
        repository.files.__contains__, lambda index: repository.download([index]) / index
    )
    if weights is None:
        raise no_weights(name, [file for file in repository.files if "/" not in file])
    if weights.missing:
        raise EngineboxError(
            f"On the hub, {name} lacks {weights.missing[0]}, though {weights.entry} needs it. "
            "Name a commit that has it with --revision."
        )
    # The weights come last, so a snapshot that has them all has the rest too.
    folder = repository.download(wanted)
    if not repository.lacking(weights.shards):
        return

    from .config import read_config_file

    # This refuses the model before gigabytes arrive.
    config = read_config_file(folder / WEIGHT_SETS[weights.entry], options)
    if check and (download := repository.pending(weights.shards)):
        check(config, download)
    repository.download(weights.shards)


def _matches(file: str, pattern: str) -> bool:
    """As in a glob, a star stays within one folder."""
    return file.count("/") == pattern.count("/") and fnmatch.fnmatch(file, pattern)


def _explained(error: Exception, name: str, revision: str | None) -> EngineboxError:
    from huggingface_hub import errors

    if isinstance(error, EngineboxError):
        return error
    if isinstance(error, errors.GatedRepoError):
        return EngineboxError(
            f"{name} is gated. Ask for access at https://huggingface.co/{name}, then set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return EngineboxError(f"{name} has no revision {revision}. Check --revision.")
    if isinstance(error, (errors.RepositoryNotFoundError, errors.HFValidationError)):
        return EngineboxError(
            f"{name} is neither a folder nor a model on the hub. Check the spelling; a private model needs HF_TOKEN."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return EngineboxError(
            f"{name} is no folder, the hub's cache has no whole download of it, and HF_HUB_OFFLINE is set. "
            "Unset that, or name the cache that has it with --download-dir."
        )
    if getattr(error, "errno", None) in NO_SPACE or "No space left" in _reason(error):
        return EngineboxError(
            f"There is no room to download {name}. Free some space, or name another disk with --download-dir."
        )
    if isinstance(error, OSError) and error.filename:
        return EngineboxError(
            f"Cannot download {name} to {error.filename}: {error.strerror}. "
            "Name a folder that can be written with --download-dir."
        )
    return EngineboxError(
        f"{name} is no folder, and downloading it failed ({_reason(error)}). "
        "Check the spelling, HF_TOKEN and the network, or name a local folder."
    )


def _reason(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
