"""Serves the routes under a prefix too, for a proxy that routes by path."""

from __future__ import annotations

from urllib.parse import quote

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class RootPath:
    """Some proxies take the prefix off and some leave it on, so a request may come with it or without."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app = app
        self._prefix = prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, path = self._app, scope["path"]
        if path == self._prefix:
            app = RedirectResponse(quote(path) + "/")  # the page's links are relative
        elif path.startswith(self._prefix + "/"):
            scope = {**scope, "path": path[len(self._prefix) :]}
        await app(scope, receive, send)
