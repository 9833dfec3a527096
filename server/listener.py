"""The listening socket. It is claimed first, so that a taken port is reported before any long work."""

from __future__ import annotations

import socket

from ..runtime.errors import EngineboxError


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
        raise cannot_listen(host, port, error) from None
    return listener


def cannot_listen(host: str, port: int, error: Exception) -> EngineboxError:
    reason = getattr(error, "strerror", None) or error
    return EngineboxError(f"Cannot listen on {host} port {port}: {reason}. Choose another --host or --port.")


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
