"""Gets the files behind `image_url`: from a data: URL, or from a host that the operator has listed."""

from __future__ import annotations

import base64
import binascii
import contextlib
import http.client
import socket
import threading
import time
from typing import Collection, Iterator, Sequence
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from ..runtime.errors import RequestError
from ..runtime.frontend.images import PictureFile
from .openai.chat_schemas import ImageUrl

MAX_FETCHED_BYTES = 32 << 20
FETCH_SECONDS = 10.0
_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


class _Unusable(Exception):
    """The message continues a sentence about the URL."""


def picture_files(urls: Sequence[tuple[str, ImageUrl]], allowed_hosts: Collection[str]) -> list[PictureFile]:
    """Takes each URL with its place in the request. The limits on size and time are for all together."""
    fetcher = _Fetcher(allowed_hosts)
    files = []
    for field, image in urls:
        try:
            is_inline = image.url[:5].lower() == "data:"
            content = _inline_content(image.url) if is_inline else fetcher.fetch(image.url)
        except _Unusable as problem:
            raise RequestError(f"{field} {problem}.", field) from None
        files.append(PictureFile(content, field, image.detail == "low"))
    return files


def _inline_content(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise _Unusable("must start as in data:image/png;base64,")
    text = "".join(unquote(payload).split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except (binascii.Error, ValueError):
        raise _Unusable("is not valid base64. Encode the picture again") from None


class _Fetcher:
    def __init__(self, allowed_hosts: Collection[str]) -> None:
        self._allowed = {host.lower() for host in allowed_hosts}
        self._bytes_left = MAX_FETCHED_BYTES
        self._deadline = time.monotonic() + FETCH_SECONDS

    def fetch(self, url: str) -> bytes:
        try:
            for _ in range(_MAX_REDIRECTS + 1):
                with self._get(self._checked(url)) as reply:
                    location = reply.getheader("location")
                    if reply.status not in _REDIRECTS or not location:
                        return self._body(reply)
                url = urljoin(url, location)
        except (OSError, ValueError, http.client.HTTPException) as error:
            self._seconds_left()
            raise _Unusable(f"could not be fetched ({type(error).__name__}). Check the URL") from None
        raise _Unusable(f"redirects more than {_MAX_REDIRECTS} times. Name the picture itself")

    def _checked(self, url: str) -> SplitResult:
        parts = urlsplit(url)
        if parts.scheme not in _CONNECTIONS or not parts.hostname or "@" in parts.netloc:
            raise _Unusable("must be a data: URL, or an http(s) URL with no user name")
        port = parts.port or _CONNECTIONS[parts.scheme].default_port
        host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
        if not self._allowed & {host, f"{host}:{port}"}:
            raise _Unusable(
                f"leads to {host}:{port}, which is not in --allowed-media-domains. Send the picture as a data: URL"
            )
        return parts

    @contextlib.contextmanager
    def _get(self, url: SplitResult) -> Iterator[http.client.HTTPResponse]:
        kind = _CONNECTIONS[url.scheme]
        connection = kind(url.hostname or "", url.port or kind.default_port, timeout=self._seconds_left())
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(connection.close)
            connection.connect()
            # A timeout starts afresh at every byte, so by itself it lets a host drip for ever.
            timer = threading.Timer(self._seconds_left(), _cut_off, [connection.sock])
            cleanup.callback(timer.cancel)
            timer.start()
            target = (url.path or "/") + (f"?{url.query}" if url.query else "")
            connection.request(
                "GET", quote(target, safe="%/:?#[]@!$&'()*+,;="), headers={"User-Agent": "enginebox"}
            )
            yield cleanup.enter_context(connection.getresponse())

    def _body(self, reply: http.client.HTTPResponse) -> bytes:
        if reply.status != 200:
            raise _Unusable(f"could not be fetched: its host answered {reply.status}. Check the URL")
        content = reply.read(self._bytes_left + 1)
        self._seconds_left()
        self._bytes_left -= len(content)
        if self._bytes_left < 0:
            raise _Unusable(
                f"takes the request's downloads over {MAX_FETCHED_BYTES} bytes. Use a smaller picture"
            )
        return content

    def _seconds_left(self) -> float:
        seconds = self._deadline - time.monotonic()
        if seconds <= 0:
            raise _Unusable(
                f"was not fetched within {FETCH_SECONDS:g} seconds. Send the picture as a data: URL"
            )
        return seconds


def _cut_off(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
