"""A batch's output file. Each result is added as it comes, so the file is also the record of what is done."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO, Iterator, NamedTuple, Optional, Sequence

import msgspec

from ...runtime.errors import EngineboxError
from ..stream_formats import json_line
from .requests import BatchRequest

_LINE_START = b'{"id":"batch_req_'
# Standard output, even if it leads to a file, is not ours to read or replace: the log may be going there too.
_DEVICE_FOLDERS = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class LineError(msgspec.Struct):
    code: str
    message: str


class Result(msgspec.Struct):
    id: str
    custom_id: Optional[str]
    response: Optional[Response]
    error: Optional[LineError]

    @property
    def status(self) -> int:
        return self.response.status_code if self.response else 400


class _Stored(NamedTuple):
    offset: int
    status: int


class Results:
    def __init__(self, path: Path, file: BinaryIO, requests: Sequence[BatchRequest]) -> None:
        self._path = path
        self._file = file
        self._requests = requests
        self._stored: dict[str, _Stored] = {}
        self._size = 0
        if file.readable():
            self._resume()

    @property
    def missing(self) -> list[BatchRequest]:
        return [request for request in self._requests if request.id not in self._stored]

    @property
    def failures(self) -> int:
        return sum(stored.status != 200 for stored in self._stored.values())

    def add(self, result: Result) -> None:
        line = json_line(result)
        with _writing(self._path):
            self._file.write(line)
            self._file.flush()
        self._stored[result.id] = _Stored(self._size, result.status)
        self._size += len(line)

    def put_in_order(self) -> None:
        """Once all are there. This also drops the failures of lines that have since been mended."""
        if not self._file.readable():
            return
        path = self._path.resolve()
        needs = " It has all the results, but putting them in order needs room for a copy beside it."
        with _writing(path, needs), tempfile.TemporaryDirectory(dir=path.parent) as folder:
            ordered = Path(folder, path.name)
            with ordered.open("wb") as copy:
                for request in self._requests:
                    self._file.seek(self._stored[request.id].offset)
                    copy.write(self._file.readline())
                copy.flush()
                os.fsync(copy.fileno())
            shutil.copymode(path, ordered)
            ordered.replace(path)

    def _resume(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise EngineboxError(
                f"Another run is writing {self._path}. Wait for it, or name another file."
            ) from None
        wanted = {request.id for request in self._requests}
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                self._file.truncate(self._size)  # a kill cut it short
                break
            result = _decoded(line)
            if line.strip() and (result is None or (result.id not in wanted and result.status == 200)):
                raise EngineboxError(
                    f"{self._path} exists, and its line {number} is no result of these requests, from this model "
                    "with these settings. Name another file, or remove that one."
                )
            # What failed is tried again, since the flags may have been mended.
            if result and result.status == 200:
                self._stored[result.id] = _Stored(self._size, result.status)
            self._size += len(line)


@contextlib.contextmanager
def opened_results(path: Path, requests: Sequence[BatchRequest]) -> Iterator[Results]:
    """A pipe or a device is only written to."""
    with _writing(path):
        is_file = path.parent not in _DEVICE_FOLDERS and (path.is_file() or not path.exists())
        file: BinaryIO = path.open("a+b") if is_file else path.open("ab")
    try:
        yield Results(path, file, requests)
    finally:
        with contextlib.suppress(OSError):  # `add` has reported it
            file.close()


def _decoded(line: bytes) -> Result | None:
    try:
        return msgspec.json.decode(line, type=Result)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return None


@contextlib.contextmanager
def _writing(path: Path, advice: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EngineboxError(f"Cannot write {path}: {error.strerror}.{advice}") from None
