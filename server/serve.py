"""Runs the HTTP server in front of the started engine processes."""

from __future__ import annotations

import gc
import ipaddress
import logging
import signal
import socket
import ssl
from typing import Sequence

import uvicorn
import uvloop

from ..runtime.errors import EngineboxError
from ..runtime.util.signals import on_termination
from .app import create_app
from .http.connection import connection_type
from .http.lifecycle import DrainingServer
from .http.listener import BACKLOG, listen, url_of
from .models import ServedModels
from .options import ServerOptions
from .starting import StartingModel
from .threads import limit_threads

logger = logging.getLogger(__name__)

# Longer than clients keep idle connections, so that none reuses a connection just as we close it.
_KEEP_ALIVE_SECONDS = 75


def serve(listener: socket.socket, tls: ssl.SSLContext | None, starting: Sequence[StartingModel]) -> None:
    """Returns after a signal, once running requests have finished. Raises if an engine fails."""
    models = ServedModels(starting)
    options = starting[0].options  # what concerns the whole server is the same in all
    if not options.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        logger.warning("There is no --api-key, so anyone who can reach this address can use the model.")
    uvloop.run(_serve_http(listener, tls, models, options))


async def _serve_http(
    listener: socket.socket, tls: ssl.SSLContext | None, models: ServedModels, options: ServerOptions
) -> None:
    limit_threads()
    engines = models.engines
    app, backpressure = create_app(models, options)
    config = uvicorn.Config(
        app,
        http=connection_type(options.client_timeout),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    config.load()
    config.ssl = tls
    server = DrainingServer(config, engines, backpressure, options.drain_timeout)
    # uvicorn sets these only while it serves, and a signal just before or after must be a clean exit too.
    signal.signal(signal.SIGINT, server.handle_exit)
    on_termination(server.handle_exit)

    await engines.connect()
    gc.freeze()
    listen(listener, options.client_timeout)
    names = ", ".join(model.names[0] for model in models)
    url = url_of(listener, secure=tls is not None)
    logger.info("Serving %s at %s/v1", names, url)
    logger.info("To try it in a browser, open %s/", url)
    try:
        await server.serve([listener])
    finally:
        engines.close()
    if engines.failure:
        raise EngineboxError(engines.failure)
