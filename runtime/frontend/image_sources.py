"""Loads the file behind an image's URL: a data: URL, or an http(s) URL on a host that has been allowed."""

from __future__ import annotations

import base64
import binascii
import contextlib
import dataclasses
import http.client
import socket
import string
import threading
import time
from typing import Collection, Iterator, Sequence
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit

from ..errors import RequestError
from .images import ImageFile
from .request import ImagePart

MAX_FETCHED_BYTES = 32 << 20
FETCH_SECONDS = 10.0
_PIECE_CHARS = 1 << 16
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
    fetcher = Fetcher(allowed_hosts)
    return [_load(fetcher.fetched(image)) for image in images]


def _load(image: ImagePart) -> ImageFile:
    with _blaming(image):
        content = _inline_content(image.source) if isinstance(image.source, str) else image.source
    return ImageFile(content, image.field, image.low_detail)


@contextlib.contextmanager
def _blaming(image: ImagePart) -> Iterator[None]:
    try:
        yield
    except _Unusable as problem:
        raise RequestError(f"{image.field} {problem}.", image.field) from None


def _inline_content(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise _Unusable("must start as in data:image/png;base64,")
    pieces = []
    unfinished = b""
    try:
        for piece in _unquoted_pieces(payload):
            text = unfinished + piece.translate(None, string.whitespace.encode())
            end = len(text) - len(text) % 4
            pieces.append(base64.b64decode(text[:end], validate=True))
            unfinished = text[end:]
        pieces.append(base64.b64decode(unfinished + b"=" * (-len(unfinished) % 4), validate=True))
    except (binascii.Error, ValueError):
        raise _Unusable("is not valid base64. Encode the image again") from None
    return b"".join(pieces)


def _unquoted_pieces(text: str) -> Iterator[bytes]:
    """Decoding megabytes in one call would hold the GIL, and unquoting them takes many times their memory."""
    start = 0
    while start < len(text):
        end = start + _PIECE_CHARS
        escape = text.find("%", end - 2, end)
        end = escape if escape > start else end
        yield unquote_to_bytes(text[start:end])
        start = end


class Fetcher:
    """Fetches one request's images."""

    def __init__(self, allowed_hosts: Collection[str]) -> None:
        self._allowed = {host.lower() for host in allowed_hosts}
        self._bytes_left = MAX_FETCHED_BYTES
        self._deadline = time.monotonic() + FETCH_SECONDS
        self._socket: socket.socket | None = None

    def fetched(self, image: ImagePart) -> ImagePart:
        """With its file in place of its URL, if it is remote."""
        if not image.is_remote:
            return image
        with _blaming(image):
            return dataclasses.replace(image, source=self._fetch(str(image.source)))

    def cancel(self) -> None:
        """Ends a fetch that another thread is waiting for."""
        self._deadline = 0
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _fetch(self, url: str) -> bytes:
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
            self._socket = connection.sock
            # A socket's timeout restarts at every byte, so it would not stop a host that sends very slowly.
            timer = threading.Timer(self._seconds_left(), self.cancel)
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
        if reply.length:
            raise _Unusable("could not be fetched: its host hung up early. Try again")
        return content

    def _seconds_left(self) -> float:
        seconds = self._deadline - time.monotonic()
        if seconds <= 0:
            raise _Unusable(
                f"was not fetched within {FETCH_SECONDS:g} seconds. Send the image as a data: URL"
            )
        return seconds
