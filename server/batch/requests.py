"""Reads a batch's input file."""

from __future__ import annotations

import codecs
import hashlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Optional

import msgspec

from ...runtime.errors import EngineboxError


class _Named(msgspec.Struct):
    custom_id: str


class _Line(_Named, forbid_unknown_fields=True):
    url: str
    body: msgspec.Raw
    method: Literal["POST"] = "POST"


class _Body(msgspec.Struct):
    stream: Optional[bool] = None


@dataclass
class BatchRequest:
    id: str
    """Follows from the line and the models' settings, so that a later run knows which results it has."""
    line: int
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    problem: str | None = None
    """Why the line is no request."""


def read_requests(path: Path, models: str) -> list[BatchRequest]:
    """`models` is any text that stands for the models and their settings."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise EngineboxError(f"Cannot read {path}: {error.strerror}.") from None
    requests = []
    repeats: Counter[bytes] = Counter()
    first_lines: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        line = line.lstrip(codecs.BOM_UTF8).strip()
        if not line:
            continue
        repeats[line] += 1
        digest = hashlib.sha256(f"{models!r} {repeats[line]} ".encode() + line).hexdigest()
        request = _parsed(BatchRequest(f"batch_req_{digest[:32]}", number), line)
        if request.custom_id is not None and not request.problem:
            first = first_lines.setdefault(request.custom_id, number)
            request.problem = f"its custom_id is that of line {first} too" if first != number else None
        requests.append(request)
    if all(request.problem for request in requests):
        cause = f"Line {requests[0].line}: {requests[0].problem}" if requests else "It is empty"
        raise EngineboxError(
            f"{path} has no request. {cause}. It must be UTF-8, and each line must be like "
            '{"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hi"}}'
        )
    return requests


def _parsed(request: BatchRequest, line: bytes) -> BatchRequest:
    try:
        text = line.decode()
        request.custom_id = msgspec.json.decode(text, type=_Named).custom_id
        fields = msgspec.json.decode(text, type=_Line)
        request.url, request.body = fields.url, bytes(fields.body)
        if not request.body.startswith(b"{"):
            request.problem = "its body is not an object"
        elif msgspec.json.decode(request.body, type=_Body).stream:
            request.problem = "a batch cannot stream, so leave stream out"
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        request.problem = str(error)
    return request
