"""Runs the HTTP server in front of a started engine process."""

from __future__ import annotations

import gc
import logging
import signal
import socket
from dataclasses import dataclass

import uvicorn
import uvloop

from ..runtime.admission import Admission
from ..runtime.bundle import Bundle
from ..runtime.chat import ChatEncoder
from ..runtime.errors import EngineboxError
from ..runtime.manifest import BLOCK_SIZE
from ..runtime.options import EngineOptions
from ..runtime.tokenizer import Tokenizer
from .app import create_app
from .engine_client import EngineClient
from .engine_process import EngineProcess
from .listener import cannot_listen, url_of
from .model import ServedModel

logger = logging.getLogger(__name__)

# Longer than clients keep idle connections, or they would now and then reuse one that is just being closed.
_KEEP_ALIVE_SECONDS = 75


@dataclass(frozen=True)
class ServerOptions:
    names: list[str]
    chat_template: str | None = None
    log_requests: bool = True


def serve(
    listener: socket.socket,
    bundle: Bundle,
    process: EngineProcess,
    engine_options: EngineOptions,
    options: ServerOptions,
) -> None:
    """Returns after a signal, once running requests have finished. Raises if the engine fails."""
    tokenizer = Tokenizer(bundle)
    chat = ChatEncoder(
        bundle, tokenizer, engine_options.context_length(bundle.manifest.geometry), options.chat_template
    )
    ready = process.wait_until_ready()
    capacity = ready.capacity
    pool_tokens = capacity.num_blocks * BLOCK_SIZE
    logger.info("Running on %s, with a KV cache of %d tokens", ready.description, pool_tokens)
    if pool_tokens < capacity.max_model_len - 1:
        logger.warning(
            "The KV cache is smaller than the context length of %d, so longer requests will be refused. "
            "See --kv-cache-tokens.",
            capacity.max_model_len,
        )
    model = ServedModel(
        options.names, capacity, tokenizer, chat, Admission(bundle.manifest, capacity, engine_options.seed)
    )

    try:
        listener.listen()
    except OSError as error:
        host, port = listener.getsockname()[:2]
        raise cannot_listen(host, port, error) from None
    uvloop.run(_serve_http(listener, model, process, options))


async def _serve_http(
    listener: socket.socket, model: ServedModel, process: EngineProcess, options: ServerOptions
) -> None:
    def stop(*_: object) -> None:
        server.should_exit = True

    engine = EngineClient(process, on_failure=stop)
    config = uvicorn.Config(
        create_app(model, engine, options.log_requests),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again after draining. With this handler in place, that is a clean exit.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)

    await engine.connect()
    gc.freeze()
    logger.info("Serving %s at %s/v1", options.names[0], url_of(listener))
    try:
        await server.serve([listener])
    finally:
        engine.close()
    if engine.failure:
        raise EngineboxError(engine.failure)
