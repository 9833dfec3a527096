"""The container's health check: asks /health on whatever port and scheme the server was started with."""

from __future__ import annotations

import contextlib
import http.client
import os
import ssl
import sys
from pathlib import Path

from enginebox.cli.arguments import parse

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def serve_arguments() -> list[str]:
    """The server need not be process 1: an init may have started it."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = os.fsdecode((process / "cmdline").read_bytes()).split("\0")[:-1]
            is_server = len(words) > 2 and Path(words[1]).name == "enginebox" and words[2] == "serve"
            if is_server and process.stat().st_uid == os.getuid():
                return words[2:]
    sys.exit("enginebox serve is not running.")


def check(arguments: list[str]) -> None:
    _, settings = parse(arguments)
    host = _LOOPBACK_OF.get(settings.host, settings.host)
    if settings.ssl_certfile:
        # The certificate is for the server's public name, and nothing secret is sent.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        connection = http.client.HTTPSConnection(host, settings.port, timeout=10, context=context)
    else:
        connection = http.client.HTTPConnection(host, settings.port, timeout=10)
    try:
        connection.request("GET", "/health")
        reply = connection.getresponse()
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"No answer on port {settings.port}: {error}")
    if reply.status != 200:
        sys.exit(f"/health answered {reply.status}: {reply.read().decode(errors='replace')}")


if __name__ == "__main__":
    check(serve_arguments())
