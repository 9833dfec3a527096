"""Logging for our own processes. Code that uses the Python API configures its own."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import traceback
from datetime import datetime, timezone
from typing import Any, Iterator

LOG_FORMATS = ("text", "json")
# Child processes inherit it, and so log as their parent does.
_FORMAT_VARIABLE = "_ENGINEBOX_LOG_FORMAT"
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_HANDLER = logging.StreamHandler()


class _TextFormatter(logging.Formatter):
    """Only a record's first line starts at the margin, so no text inside it can pass for another record."""

    def format(self, record: logging.LogRecord) -> str:
        text = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], super().format(record))
        return text.replace("\n", "\n    ")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": super().format(record),
            **getattr(record, "fields", {}),
        }
        return json.dumps(entry)  # all in ASCII, so that no reader finds a line break inside


def fields(**values: Any) -> dict[str, Any]:
    """The `extra` of a log call. JSON logs show the values as keys of their own."""
    return {"fields": values}


def logs_are_json() -> bool:
    return os.environ.get(_FORMAT_VARIABLE) == "json"


def set_log_format(log_format: str) -> None:
    os.environ[_FORMAT_VARIABLE] = log_format
    _use_format()


@contextlib.contextmanager
def logs_held_back() -> Iterator[None]:
    """What is logged inside is written at the end, in the format that has been set by then."""
    held: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        held.append(record)
        return False

    _HANDLER.addFilter(hold)
    try:
        yield
    finally:
        _HANDLER.removeFilter(hold)
        for record in held:
            _HANDLER.handle(record)


def _use_format() -> None:
    text = _TextFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    _HANDLER.setFormatter(_JsonFormatter() if logs_are_json() else text)
    logging.captureWarnings(logs_are_json())


def configure_logging() -> None:
    _use_format()
    logging.basicConfig(level=logging.WARNING, handlers=[_HANDLER])
    logging.getLogger("enginebox").setLevel(logging.INFO)
    # Its advice is about running models in transformers, which we do not.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def describe_fault(error: BaseException) -> str:
    """The type and the place, for the log. The message is left out, as it may quote a prompt."""
    return f"{type(error).__name__}\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}"
