"""The HTTP server's options. This module is quick to import, so they are checked before the model loads."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional

from ..runtime.errors import EngineboxError
from ..runtime.frontend.markup import REASONING_PARSERS, TOOL_CALL_PARSERS
from ..runtime.options import MAX_IMAGES, flag, setting
from ..runtime.util.logs import LOG_FORMATS

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+")
_ROOT_PATH = re.compile(r"[^\s?#:]*")
_HOST = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d+)?")


@dataclass(frozen=True)
class ServerSettings:
    """The HTTP server's flags."""

    host: str = setting("127.0.0.1", "the address to listen on", per_model=False)
    port: int = setting(8000, "the port to listen on", per_model=False)
    root_path: Optional[str] = setting(None, "also serve every route under this prefix", per_model=False)
    served_model_name: Optional[List[str]] = setting(None, "the names that clients use (default: MODEL)")
    chat_template: Optional[str] = setting(
        None, "a Jinja file, or its text, to replace the model's template", path="or template"
    )
    default_chat_template_kwargs: Optional[Dict[str, Any]] = setting(
        None, "variables for the chat template, unless a request sets them"
    )
    override_generation_config: Optional[Dict[str, Any]] = setting(
        None, "sampling defaults, with the keys of a generation_config.json"
    )
    tool_call_parser: Optional[str] = setting(
        None, "the format of tool calls (default: found from the template)", choices=tuple(TOOL_CALL_PARSERS)
    )
    reasoning_parser: Optional[str] = setting(
        None, "the format of reasoning (default: found from the template)", choices=tuple(REASONING_PARSERS)
    )
    allow_control_tokens: bool = setting(False, "let control tokens typed in a message become real ones")
    strict_fields: bool = setting(
        False, "refuse every request field and schema keyword that would be ignored", per_model=False
    )
    disable_log_requests: bool = setting(False, "do not log a line for each request", per_model=False)
    log_format: str = setting(
        "text", "json writes each log entry as one object", choices=LOG_FORMATS, per_model=False
    )

    api_key: Optional[List[str]] = setting(
        None, "bearer tokens, one of which clients must send", secret=True, per_model=False
    )
    ssl_certfile: Optional[str] = setting(
        None, "serve HTTPS with this PEM certificate chain", path="always", per_model=False
    )
    ssl_keyfile: Optional[str] = setting(
        None, "its private key, if that is in another file", path="always", per_model=False
    )
    allowed_media_domains: Optional[List[str]] = setting(
        None, "hosts that images may be fetched from, as HOST or HOST:PORT"
    )
    max_images: int = setting(MAX_IMAGES, "images in one request")
    allowed_origins: Optional[List[str]] = setting(
        None, "web origins whose pages may call the API, or *", per_model=False
    )
    max_queued_requests: int = setting(1024, "requests that may wait for the batch; more get a 429")
    client_timeout: float = setting(
        30, "seconds that a client may stall in sending or reading", per_model=False
    )
    drain_timeout: float = setting(60, "seconds that requests get to finish after SIGTERM", per_model=False)
    response_store_mb: int = setting(
        256, "memory for what /v1/responses stores; 0 stores nothing", per_model=False
    )
    response_store_seconds: float = setting(86400, "how long a stored response is kept", per_model=False)


@dataclass(frozen=True)
class ServerOptions(ServerSettings):
    """The server's settings, checked.

    By now `chat_template` is the template's text, never a file's name, and `override_generation_config` also has
    what --generation-config names.
    """

    names: List[str] = field(default_factory=list)
    """The names that the model answers to: `served_model_name`, or else those that follow from MODEL."""
    fits_context: bool = False
    """Whether the context length is cut down to what the KV cache holds."""

    @property
    def prefix(self) -> str:
        """`root_path`, with a slash only at its start. Empty if there is none."""
        return f"/{(self.root_path or '').strip('/')}".rstrip("/")

    def __post_init__(self) -> None:
        for name in ("max_queued_requests", "drain_timeout", "response_store_mb", "response_store_seconds"):
            if getattr(self, name) < 0:
                raise EngineboxError(f"{flag(name)} must be 0 or more, not {getattr(self, name)}.")
        if self.client_timeout <= 0:
            raise EngineboxError(f"--client-timeout must be above 0, not {self.client_timeout}.")
        if not 0 <= self.max_images <= MAX_IMAGES:
            raise EngineboxError(f"--max-images must be between 0 and {MAX_IMAGES}, not {self.max_images}.")
        if not _ROOT_PATH.fullmatch(self.prefix):
            raise EngineboxError(f"--root-path takes a path such as /llm, not {self.root_path}.")
        if not all(re.fullmatch(r"[!-~]([ -~]*[!-~])?", key) for key in self.api_key or ()):
            raise EngineboxError(
                "--api-key must be printable ASCII, or clients could not send it in a header."
            )
        for host in self.allowed_media_domains or ():
            if not _HOST.fullmatch(host):
                raise EngineboxError(
                    f"--allowed-media-domains takes hosts such as example.com or example.com:8443, not {host}."
                )
        for origin in self.allowed_origins or ():
            if not _ORIGIN.fullmatch(origin):
                raise EngineboxError(
                    f"--allowed-origins takes * or origins such as https://example.com, with no path, not {origin}."
                )
