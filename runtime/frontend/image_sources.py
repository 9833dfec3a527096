"""Loads the file behind an image's URL: a data: URL, or an http(s) URL on a host that has been allowed."""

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

from ..errors import RequestError
from .images import ImageFile
from .request import ImagePart

MAX_FETCHED_BYTES = 32 << 20
FETCH_SECONDS = 10.0
_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


class _Unusable(Exception):
    """Its message completes a sentence that starts with the URL's field."""


def load_image_files(images: Sequence[ImagePart], allowed_hosts: Collection[str]) -> list[ImageFile]:
    """The limits on download size and time apply to all of a request's images together."""
    fetcher = _Fetcher(allowed_hosts)
    return [_load(image, fetcher) for image in images]


def _load(image: ImagePart, fetcher: _Fetcher) -> ImageFile:
    source = image.source
    if not isinstance(source, str):
        return ImageFile(source, image.field, image.low_detail)
    try:
        content = _inline_content(source) if source[:5].lower() == "data:" else fetcher.fetch(source)
    except _Unusable as problem:
        raise RequestError(f"{image.field} {problem}.", image.field) from None
    return ImageFile(content, image.field, image.low_detail)


def _inline_content(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise _Unusable("must start as in data:image/png;base64,")
    text = "".join(unquote(payload).split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except (binascii.Error, ValueError):
        raise _Unusable("is not valid base64. Encode the image again") from None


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
        raise _Unusable(f"redirects more than {_MAX_REDIRECTS} times. Name the image itself")

    def _checked(self, url: str) -> SplitResult:
        parts = urlsplit(url)
        if parts.scheme not in _CONNECTIONS or not parts.hostname or "@" in parts.netloc:
            raise _Unusable("must be a data: URL, or an http(s) URL with no user name")
        port = parts.port or _CONNECTIONS[parts.scheme].default_port
        host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
        if not self._allowed & {host, f"{host}:{port}"}:
            raise _Unusable(
                f"leads to {host}:{port}, which is not in --allowed-media-domains. Send the image as a data: URL"
            )
        return parts

    @contextlib.contextmanager
    def _get(self, url: SplitResult) -> Iterator[http.client.HTTPResponse]:
        kind = _CONNECTIONS[url.scheme]
        connection = kind(url.hostname or "", url.port or kind.default_port, timeout=self._seconds_left())
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(connection.close)
            connection.connect()
            # A socket's timeout restarts at every byte, so it would not stop a host that sends very slowly.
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
                f"takes the request's downloads over {MAX_FETCHED_BYTES} bytes. Use a smaller image"
            )
        return content

    def _seconds_left(self) -> float:
        seconds = self._deadline - time.monotonic()
        if seconds <= 0:
            raise _Unusable(
                f"was not fetched within {FETCH_SECONDS:g} seconds. Send the image as a data: URL"
            )
        return seconds


def _cut_off(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
