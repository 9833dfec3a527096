"""Opening and sealing bundles: folders that hold everything needed to serve one model."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import weakref
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..errors import EngineboxError
from .digests import file_digest
from .manifest import FORMAT_VERSION, FileRecord, Manifest

MANIFEST = "manifest.json"
GRAPH = "model.onnx"
WEIGHTS = "model.weights"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
HEAD = "head.npz"
PLAN = "model.plan"
EXPERTS = "model.experts"
ADAPTER_SITES = "model.adapters"
KERNELS = "kernels"
REFERENCE_LOGITS = "reference_logits.npz"
VISION_GRAPH = "vision.onnx"
VISION_WEIGHTS = "vision.weights"
VISION_PLAN = "vision.plan"

_RANK_FILES = (GRAPH, WEIGHTS, PLAN, EXPERTS, ADAPTER_SITES)
_WAY_OUT = "Copy the bundle again, or make a new one with `enginebox export`."


class _Versioned(msgspec.Struct):
    format_version: int


def rank_file(name: str, rank: int, ranks: int) -> str:
    """What a rank's file is called: model.onnx becomes model.rank0.onnx.

    Rank 0's is renamed too, so that a release that knows no ranks finds nothing to run.
    """
    if ranks == 1 or name not in _RANK_FILES:
        return name
    return name.replace(".", f".rank{rank}.")


def rank_paths(folder: Path, name: str, ranks: int) -> list[Path]:
    return [folder / rank_file(name, rank, ranks) for rank in range(ranks)]


def experts_beside(file: Path) -> Path:
    """The experts that go with a rank's graph or weights."""
    return file.with_suffix(Path(EXPERTS).suffix)


def is_bundle(folder: Path) -> bool:
    try:
        os.stat(folder / MANIFEST)
    except PermissionError:
        # A hub name also fails so, in a working folder that cannot be read.
        if folder.is_absolute() or os.path.isdir(folder):
            raise _not_permitted(folder) from None
    except (OSError, ValueError):
        pass
    # A checkpoint may ship a manifest.json of its own, but a bundle never has a config.
    marks = MANIFEST, WEIGHTS, rank_file(WEIGHTS, 0, 2)
    has_bundle_file = any(os.path.isfile(folder / name) for name in marks)
    return has_bundle_file and not any(
        os.path.exists(folder / name) for name in ("config.json", "params.json")
    )


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest
    rank: int = 0
    """Whose graph, weights, experts and plan `file` and `record` give."""

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> Bundle:
        """Read the manifest, without looking at the files that it lists."""
        path = Path(os.path.expanduser(folder)).absolute()
        file = path / MANIFEST
        try:
            text = file.read_bytes()
            version = msgspec.json.decode(text, type=_Versioned).format_version
            if version > FORMAT_VERSION:
                raise EngineboxError(
                    f"{path} has bundle format {version}, and this enginebox reads up to {FORMAT_VERSION}. "
                    "Upgrade enginebox, or export the model again with this version."
                )
            bundle = cls(path, msgspec.json.decode(text, type=Manifest))
        except (FileNotFoundError, NotADirectoryError):
            raise EngineboxError(
                f"{path} is not a bundle: it has no {MANIFEST}. Make one with `enginebox export`."
            ) from None
        except PermissionError:
            raise _not_permitted(file) from None
        except (OSError, UnicodeError, msgspec.DecodeError) as error:
            raise EngineboxError(f"Cannot read {file}: {error}. {_WAY_OUT}") from None
        last = bundle.for_rank(bundle.manifest.tensor_parallel_size - 1)
        if last.rank and not (last.has(GRAPH) or last.has(PLAN)):
            raise EngineboxError(f"The bundle {path} is damaged: it has no rank {last.rank}. {_WAY_OUT}")
        return bundle

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Bundle:
        """Read the manifest and check every file against it. The bundle is in use for as long as the result lives."""
        bundle = cls.read(folder)
        _mark_in_use(bundle)
        for name, record in bundle.manifest.files.items():
            problem = _problem_with(bundle.path / name, record)
            if problem:
                raise EngineboxError(f"The bundle {bundle.path} is damaged: {name} {problem}. {_WAY_OUT}")
        return bundle

    def for_rank(self, rank: int) -> Bundle:
        """The bundle as that rank sees it."""
        return Bundle(self.path, self.manifest.for_rank(rank), rank)

    def file(self, name: str) -> Path:
        return self.path / self._stored_name(name)

    def record(self, name: str) -> FileRecord:
        return self.manifest.files[self._stored_name(name)]

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self.manifest.files

    def rank_sizes(self, name: str) -> list[int]:
        """Of each rank's file, or 0 where there is none."""
        ranks = map(self.for_rank, range(self.manifest.tensor_parallel_size))
        return [rank.record(name).size if rank.has(name) else 0 for rank in ranks]

    def check_tensor_parallel_size(self, asked: int | None) -> None:
        size = self.manifest.tensor_parallel_size
        if asked not in (None, size):
            raise EngineboxError(
                f"--tensor-parallel-size {asked} cannot be applied to {self.path}, which was exported with size "
                f"{size}. Drop it, or use it with the checkpoint {self.manifest.source.name}."
            )

    def _stored_name(self, name: str) -> str:
        return rank_file(name, self.rank, self.manifest.tensor_parallel_size)

    @functools.cached_property
    def tokenizer_json(self) -> bytes:
        """Kept, because grammars and typed control tokens load it much later, when the file may have changed."""
        try:
            return (self.path / TOKENIZER).read_bytes()
        except OSError as error:
            raise EngineboxError(
                f"Cannot read {self.path / TOKENIZER}: {error.strerror}. {_WAY_OUT}"
            ) from None

    def chat_template(self) -> str | None:
        if CHAT_TEMPLATE not in self.manifest.files:
            return None
        return (self.path / CHAT_TEMPLATE).read_bytes().decode("utf-8-sig")


def seal(folder: Path, manifest: Manifest) -> None:
    """Record every file of `folder` in the manifest, and write that."""
    files = {
        path.relative_to(folder).as_posix(): FileRecord(path.stat().st_size, file_digest(path))
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    fields = {**msgspec.structs.asdict(manifest), "files": files}
    if manifest.pooling:
        # A release that knows no tasks requires this key, and so refuses the bundle instead of sampling from it.
        del fields["generation"]
    encoded = msgspec.json.encode(fields)
    (folder / MANIFEST).write_bytes(msgspec.json.format(encoded) + b"\n")


def _mark_in_use(bundle: Bundle) -> None:
    """`enginebox cache prune` spares a bundle whose manifest is locked."""
    with contextlib.suppress(OSError):  # a file system with no locks, on which nothing is pruned either
        descriptor = os.open(bundle.path / MANIFEST, os.O_RDONLY)
        weakref.finalize(bundle, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def _problem_with(file: Path, record: FileRecord) -> str | None:
    try:
        size = file.stat().st_size
        if size != record.size:
            return f"has {size} bytes instead of {record.size}"
        if file_digest(file) != record.sha256:
            return "has changed since it was exported"
    except FileNotFoundError:
        return "is missing"
    except PermissionError:
        raise _not_permitted(file) from None
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    return None


def _not_permitted(path: Path) -> EngineboxError:
    return EngineboxError(
        f"Cannot read {path}: Permission denied. Check its permissions: user {os.getuid()} needs to read it."
    )
