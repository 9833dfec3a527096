"""Extends uvicorn's HTTP protocol: limits header size, times out slow senders, and declines protocol upgrades."""

from __future__ import annotations

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEADER_BYTES = 1 << 16


def connection_type(client_timeout: float) -> type[asyncio.Protocol]:
    return type("Connection", (_Connection,), {"client_timeout": client_timeout})


class _UpgradeDecliner:
    """Wraps the parser, to parse a request again without its `Upgrade` header.

    httptools drops the body of a request that offers an upgrade, and Java's client offers HTTP/2 by default.
    """

    def __init__(self, protocol: HttpToolsProtocol) -> None:
        self.plain_head = b""
        self._protocol = protocol
        self._parser = protocol.parser

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parser, name)

    def feed_data(self, data: bytes) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as stop:
                if not self.plain_head:
                    raise
                data, self.plain_head = self.plain_head + data[stop.args[0] :], b""
                # A parser reads nothing more after a request that closes the connection.
                self._parser = httptools.HttpRequestParser(self._protocol)
                self._parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does


class _Connection(HttpToolsProtocol):
    client_timeout: float
    _deadline: asyncio.TimerHandle | None = None
    _header_bytes = 0
    parser: Any

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.parser = _UpgradeDecliner(self)
        self._close_after(self.client_timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        self._close_after(None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # The callbacks below reset this count as soon as the data turns out to be more than headers.
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than {_MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._close_after(self.client_timeout)

    def on_headers_complete(self) -> None:
        method = self.parser.get_method()
        if self.parser.should_upgrade() and method != b"CONNECT":
            lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
            lines += [name + b": " + value for name, value in self.headers if name != b"upgrade"]
            self.parser.plain_head = b"\r\n".join(lines) + b"\r\n\r\n"
        else:
            super().on_headers_complete()
            # Older versions of uvicorn miss a `close` that shares its header with other options.
            self.cycle.keep_alive &= self.parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._header_bytes = 0
        self._close_after(self.client_timeout)

    def on_message_complete(self) -> None:
        if self.parser.plain_head:
            return
        super().on_message_complete()
        self._header_bytes = 0
        # After a request that was refused before its end, uvicorn would let the connection idle for ever.
        self._close_after(self.timeout_keep_alive if self.cycle.response_complete else None)

    def _close_after(self, seconds: float | None) -> None:
        """Replaces the connection's deadline. None removes it."""
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None if seconds is None else self.loop.call_later(seconds, self.transport.close)
