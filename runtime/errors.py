"""Errors that a user can act on. They are shown as their message alone, with no traceback."""

from __future__ import annotations


class EngineboxError(Exception):
    """The message says what is wrong and the way out."""


class RequestError(EngineboxError, ValueError):
    """One request cannot be served. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class DeviceError(EngineboxError):
    """The device is no longer sound, so no request can go on in this process."""
