"""Passes TensorRT's log to Python's, and keeps its errors for the exception that follows them."""

from __future__ import annotations

import functools
import logging
from typing import Any

from .errors import GpuError
from .plugin import register

logger = logging.getLogger("enginebox.tensorrt")


class Checker:
    """TensorRT signals failure by returning None or False, and says why only to its logger."""

    def __init__(self, trt: Any) -> None:
        errors: list[str] = []

        class Logger(trt.ILogger):  # type: ignore[misc]
            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                    errors.append(message)
                    del errors[5:]  # the first ones name the cause
                is_warning = severity == trt.ILogger.Severity.WARNING
                logger.log(logging.WARNING if is_warning else logging.DEBUG, "%s", message)

        self.logger = Logger()
        self.plugins = register(trt)
        self._errors = errors

    def __call__(self, result: Any, doing: str) -> Any:
        said = " ".join(self._errors)
        self._errors.clear()
        self.plugins.raise_failure()
        if result is None or result is False:
            raise GpuError(f"TensorRT failed to {doing}. {said}".strip())
        return result


@functools.lru_cache(maxsize=None)
def checker_for(trt: Any) -> Checker:
    """One for the process: TensorRT goes on using the first logger that it was given."""
    return Checker(trt)
