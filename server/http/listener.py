"""The listening socket. It is bound first, so that a port in use is reported before the model loads."""

from __future__ import annotations

import contextlib
import resource
import socket
from os.path import expanduser
from typing import TYPE_CHECKING

from ...runtime.errors import EngineboxError

if TYPE_CHECKING:
    import ssl

BACKLOG = 2048


def bind(host: str, port: int) -> socket.socket:
    """Connections are refused until the server starts to listen on it."""
    if not 0 <= port <= 65535:
        raise EngineboxError(f"--port must be between 0 and 65535, not {port}.")
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener


def listen(listener: socket.socket, client_timeout: float) -> None:
    # Only the kernel can tell that a client has stopped reading: its buffers take megabytes before a write waits.
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = min(max(round(client_timeout * 1000), 1), 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    # Each queued request holds a socket, and the usual limit of 1024 open files is too low for a full queue.
    with contextlib.suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        listener.listen(BACKLOG)
    except OSError as error:
        host, port = listener.getsockname()[:2]
        raise _cannot_listen(host, port, error) from None


def tls_context(certfile: str | None, keyfile: str | None) -> ssl.SSLContext | None:
    if certfile is None:
        if keyfile is not None:
            raise EngineboxError("--ssl-keyfile needs its certificate too. Name that with --ssl-certfile.")
        return None
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        # With no password given, OpenSSL would wait for one at the terminal.
        context.load_cert_chain(expanduser(certfile), keyfile and expanduser(keyfile), password="")
    except OSError as error:
        files = f"--ssl-certfile {certfile}" + (f" and --ssl-keyfile {keyfile}" if keyfile else "")
        raise EngineboxError(
            f"Cannot use {files}: {error.strerror}. Name a PEM certificate and its unencrypted private key."
        ) from None
    return context


def _cannot_listen(host: str, port: int, error: Exception) -> EngineboxError:
    reason = getattr(error, "strerror", None) or error
    return EngineboxError(f"Cannot listen on {host} port {port}: {reason}. Choose another --host or --port.")


def url_of(listener: socket.socket, secure: bool) -> str:
    host, port = listener.getsockname()[:2]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return f"https://{address}" if secure else f"http://{address}"
