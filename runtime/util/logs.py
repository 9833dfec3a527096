"""Logging for our own processes. Code that uses the Python API configures its own."""

import logging
import os
import re
import traceback

_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class _Formatter(logging.Formatter):
    """Only a record's first line starts at the margin, so no text inside it can pass for another record."""

    def format(self, record: logging.LogRecord) -> str:
        text = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], super().format(record))
        return text.replace("\n", "\n    ")


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("enginebox").setLevel(logging.INFO)
    # Its advice is about running models in transformers, which we do not.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def describe_fault(error: BaseException) -> str:
    """The type and the place, for the log. The message is left out, as it may quote a prompt."""
    return f"{type(error).__name__}\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}"
