"""Runs the HTTP server in front of a started engine process."""

from __future__ import annotations

import gc
import ipaddress
import logging
import signal
import socket
import ssl

import uvicorn
import uvloop

from ..runtime.backends.kv_room import long_sequences_text, longest_sequence
from ..runtime.bundle.bundle import Bundle
from ..runtime.bundle.manifest import BLOCK_SIZE
from ..runtime.errors import EngineboxError
from ..runtime.frontend.chat import ChatEncoder
from ..runtime.frontend.frontend import Frontend
from ..runtime.options import EngineOptions
from ..runtime.text.tokenizer import Tokenizer
from ..runtime.util.signals import on_termination
from .app import create_app
from .engine.client import EngineClient
from .engine.process import EngineProcess
from .http.connection import connection_type
from .http.lifecycle import DrainingServer
from .http.listener import BACKLOG, listen, url_of
from .monitoring.metrics import Metrics
from .options import ServerOptions
from .threads import limit_threads

logger = logging.getLogger(__name__)

# Longer than clients keep idle connections, so that none reuses a connection just as we close it.
_KEEP_ALIVE_SECONDS = 75


def serve(
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    bundle: Bundle,
    process: EngineProcess,
    engine_options: EngineOptions,
    options: ServerOptions,
) -> None:
    """Returns after a signal, once running requests have finished. Raises if the engine fails."""
    tokenizer = Tokenizer(bundle)
    context_length = engine_options.context_length(bundle.manifest.geometry)
    encoder = ChatEncoder(
        bundle, tokenizer, context_length, options.chat_template, options.allow_control_tokens
    )
    ready = process.wait_until_ready()
    capacity = ready.capacity
    pool_tokens = capacity.num_blocks * BLOCK_SIZE
    logger.info("Running on %s, with a KV cache of %d tokens", ready.description, pool_tokens)
    if any(capacity.windows):
        logger.info("Sliding windows give blocks back, so it holds %s", long_sequences_text(capacity))
    if capacity.max_running < capacity.max_num_seqs:
        logger.info(
            "Recurrent state limits the batch to %d sequences. See --state-slots.", capacity.max_running
        )
    if longest_sequence(capacity) < capacity.max_model_len - 1:
        logger.warning(
            "The KV cache is smaller than the context length of %d, so longer requests will be refused. "
            "See --kv-cache-tokens.",
            capacity.max_model_len,
        )
    frontend = Frontend(encoder, capacity, engine_options.seed, options.allowed_media_domains or ())

    if not options.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        logger.warning("There is no --api-key, so anyone who can reach this address can use the model.")
    uvloop.run(_serve_http(listener, tls, frontend, process, options))


async def _serve_http(
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    frontend: Frontend,
    process: EngineProcess,
    options: ServerOptions,
) -> None:
    limit_threads()
    metrics = Metrics(process.pid)
    engine = EngineClient(process, frontend.capacity.max_running, metrics)
    app, backpressure = create_app(frontend, engine, metrics, options)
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
    server = DrainingServer(config, engine, backpressure, options.drain_timeout)
    # uvicorn sets these only while it serves, and a signal just before or after must be a clean exit too.
    signal.signal(signal.SIGINT, server.handle_exit)
    on_termination(server.handle_exit)

    await engine.connect()
    gc.freeze()
    listen(listener, options.client_timeout)
    logger.info("Serving %s at %s/v1", options.names[0], url_of(listener, secure=tls is not None))
    try:
        await server.serve([listener])
    finally:
        engine.close()
    if engine.failure:
        raise EngineboxError(engine.failure)
