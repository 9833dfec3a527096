"""How serving ends: by a drain after a signal, or at once when the engine has died."""

from __future__ import annotations

import asyncio
import logging
import socket
import time

import uvicorn

from ..engine.client import EngineClient
from .backpressure import Intake

logger = logging.getLogger(__name__)

# For the last replies to leave, once nothing is being generated.
_FLUSH_SECONDS = 5


class DrainingServer(uvicorn.Server):
    """uvicorn alone closes the port first. Here it stays open, so that probes see alive but not ready."""

    def __init__(
        self, config: uvicorn.Config, engine: EngineClient, intake: Intake, drain_timeout: float
    ) -> None:
        super().__init__(config)
        self._engine = engine
        self._intake = intake
        self._drain_timeout = drain_timeout
        self._deadline = 0.0
        self._announced = False

    def handle_exit(self, sig: int, frame: object) -> None:
        """A second signal ends the drain."""
        self._deadline = time.monotonic() + (0 if self._intake.draining else self._drain_timeout)
        self._intake.draining = True

    async def on_tick(self, counter: int) -> bool:
        await super().on_tick(counter)
        if self._engine.failure:
            return True
        if not self._intake.draining:
            return False
        if not self._announced:
            self._announced = True
            logger.info("Stopping, once %d open requests have finished", self._intake.open_requests)
        if self._intake.open_requests and time.monotonic() >= self._deadline:
            logger.warning("The drain is over, so %d requests are cut short", self._intake.open_requests)
            self._engine.fail_all("The server shut down before this request finished.")
            return True
        return not self._intake.open_requests

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self._drop_connections)
        await super().shutdown(sockets)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
