"""Serves the page, as one file, under a strict Content-Security-Policy."""

from __future__ import annotations

import base64
import functools
import hashlib
from pathlib import Path

from msgspec import Struct
from starlette.responses import HTMLResponse, Response

from ...runtime.bundle.manifest import Task

# Each uses only those before it.
_SCRIPTS = ("api.js", "view.js", "figures.js", "models.js", "chat.js")


class PageModel(Struct, rename="camel"):
    """What the page must know of a model. Only the page reads this, so it is free to change."""

    name: str
    task: Task
    chats: bool
    context_length: int


def page_response(status: int = 200) -> Response:
    html, policy = _page()
    return HTMLResponse(html, status, {"Content-Security-Policy": policy, "Cache-Control": "no-store"})


@functools.lru_cache(maxsize=None)
def _page() -> tuple[str, str]:
    """The HTML, and a policy that lets the browser run only its script and contact only this server."""
    style = _read("style.css")
    script = "\n".join(['"use strict";', *map(_read, _SCRIPTS)])
    # Inline, since a browser cannot send the API key for files that a page links to.
    html = _read("index.html").replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")
    policy = (
        f"default-src 'none'; script-src {_hash_of(script)}; style-src {_hash_of(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return html, policy


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _hash_of(content: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"
