"""The HTTP server's options. This module is quick to import, so they are checked before the model loads."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from ..runtime.errors import EngineboxError
from ..runtime.options import flag

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+")
_HOST = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d+)?")


@dataclass(frozen=True)
class ServerOptions:
    names: list[str]
    chat_template: str | None = None
    log_requests: bool = True
    allow_control_tokens: bool = False
    api_key: str | None = field(default=None, repr=False)
    allowed_origins: tuple[str, ...] = ()
    allowed_media_domains: tuple[str, ...] = ()
    max_queued_requests: int = 1024
    client_timeout: float = 30
    step_timeout: float = 60
    drain_timeout: float = 60

    def __post_init__(self) -> None:
        for name in ("max_queued_requests", "drain_timeout"):
            if getattr(self, name) < 0:
                raise EngineboxError(f"{flag(name)} must be 0 or more, not {getattr(self, name)}.")
        for name in ("client_timeout", "step_timeout"):
            if getattr(self, name) <= 0:
                raise EngineboxError(f"{flag(name)} must be above 0, not {getattr(self, name)}.")
        if self.api_key is not None and not re.fullmatch(r"[!-~]([ -~]*[!-~])?", self.api_key):
            raise EngineboxError(
                "--api-key must be printable ASCII, or clients could not send it in a header."
            )
        for host in self.allowed_media_domains:
            if not _HOST.fullmatch(host):
                raise EngineboxError(
                    f"--allowed-media-domains takes hosts such as example.com or example.com:8443, not {host}."
                )
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                raise EngineboxError(
                    f"--allowed-origins takes * or origins such as https://example.com, with no path, not {origin}."
                )
