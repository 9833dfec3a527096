"""How serving ends: by a drain after a signal, or at once when an engine has died."""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
import time

import uvicorn

from ..engine.group import EngineGroup
from .backpressure import Backpressure

logger = logging.getLogger(__name__)

# How long the last replies may take to be sent, once generation has ended.
_FLUSH_SECONDS = 5


class DrainingServer(uvicorn.Server):
    """Keeps the port open during a drain, unlike uvicorn, so that probes see the server alive but not ready."""

    def __init__(
        self, config: uvicorn.Config, engines: EngineGroup, backpressure: Backpressure, drain_timeout: float
    ) -> None:
        super().__init__(config)
        self._engines = engines
        self._backpressure = backpressure
        self._drain_timeout = drain_timeout
        self._deadline = 0.0
        self._asked_to_stop = False
        self._announced = False

    def handle_exit(self, sig: int, frame: object) -> None:
        """A second signal ends the drain. SIGHUP does not count: it often comes twice, or with SIGTERM."""
        if not self._backpressure.draining:
            self._backpressure.draining = True
            self._deadline = time.monotonic() + self._drain_timeout
        if sig != signal.SIGHUP:
            if self._asked_to_stop:
                self._deadline = time.monotonic()
            self._asked_to_stop = True

    async def on_tick(self, counter: int) -> bool:
        await super().on_tick(counter)
        self._engines.check_for_hang()
        if self._engines.failure:
            self._engines.fail_all("The server stopped, because the engine of another model failed.")
            return True
        if not self._backpressure.draining:
            return False
        if not self._announced:
            self._announced = True
            logger.info("Stopping, once %d open requests have finished", self._backpressure.open_requests)
        if self._backpressure.open_requests and time.monotonic() >= self._deadline:
            logger.warning(
                "The drain is over, so %d requests are cut short", self._backpressure.open_requests
            )
            self._engines.fail_all("The server shut down before this request finished.")
            return True
        return not self._backpressure.open_requests

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self._drop_connections)
        await super().shutdown(sockets)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
