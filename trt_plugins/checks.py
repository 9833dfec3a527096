"""Passes TensorRT's log to Python's, and keeps its errors for the exception that follows them."""

from __future__ import annotations

import logging
import threading
from typing import Any

from .errors import GpuError
from .host import Mailbox
from .plugin import register

logger = logging.getLogger("enginebox.tensorrt")


class Checker:
    """TensorRT signals failure by returning None or False, and says why only to its logger."""

    def __init__(self, trt: Any) -> None:
        errors: Mailbox[str] = Mailbox()

        class Logger(trt.ILogger):  # type: ignore[misc]
            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                    errors.post(message)
                is_warning = severity == trt.ILogger.Severity.WARNING
                logger.log(logging.WARNING if is_warning else logging.DEBUG, "%s", message)

        self.logger = Logger()
        self.plugins = register(trt)
        self._errors = errors

    def __call__(self, result: Any, doing: str) -> Any:
        said = " ".join(self._errors.collect())
        self.plugins.raise_failure()
        if result is None or result is False:
            raise GpuError(f"TensorRT failed to {doing}. {said}".strip())
        return result


_checkers: dict[Any, Checker] = {}
_making = threading.Lock()


def checker_for(trt: Any) -> Checker:
    """One for the process: TensorRT goes on using the first logger that it was given."""
    with _making:
        if trt not in _checkers:
            _checkers[trt] = Checker(trt)
        return _checkers[trt]
