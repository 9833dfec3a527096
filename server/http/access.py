"""Access control: the API key, and CORS."""

from __future__ import annotations

import hashlib
import hmac
from typing import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ..errors import errors_at
from ..monitoring.ignored import IGNORED_HEADER
from ..monitoring.request_log import PROBE_PATHS, header
from ..page.response import page_response


class KeyCheck:
    """Every path but the probes needs the key, so a new route is protected by default."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(key.encode()) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        allowed = scope["path"] in PROBE_PATHS or self._has_key(scope)
        await (self._app if allowed else _refusal(scope))(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = header(scope, b"authorization").partition(b" ")
        is_bearer = self._is_key(key) and scheme.lower() == b"bearer"
        return is_bearer or self._is_key(header(scope, b"x-api-key"))

    def _is_key(self, given: bytes) -> bool:
        digest = _digest(given.strip())
        return any(hmac.compare_digest(digest, known) for known in self._digests)


def allow_origins(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["Retry-After", "Request-Id", "X-Request-Id", IGNORED_HEADER.decode()],
    )


def _digest(key: bytes) -> bytes:
    """Digests all have one length, so the time taken to compare them does not reveal the key's length."""
    return hashlib.sha256(key).digest()


def _refusal(scope: Scope) -> Response:
    if scope["path"] == "/" and b"text/html" in header(scope, b"accept"):
        # A browser cannot send the key until it has a page that asks for it. The page holds no data.
        response = page_response(401)
    else:
        message = (
            "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        )
        response = errors_at(scope["path"]).response(401, message, code="invalid_api_key")
    response.headers["WWW-Authenticate"] = "Bearer"
    return response
