"""Serves index.html under a strict Content-Security-Policy."""

from __future__ import annotations

import base64
import functools
import hashlib
from pathlib import Path

from msgspec import Struct
from starlette.responses import HTMLResponse, Response

from ...runtime.bundle.manifest import Task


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
    html = Path(__file__).with_name("index.html").read_text(encoding="utf-8")
    policy = (
        f"default-src 'none'; script-src {_hash_of('script', html)}; style-src {_hash_of('style', html)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return html, policy


def _hash_of(tag: str, html: str) -> str:
    content = html.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0]
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"
