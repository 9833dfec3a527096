"""A Ray Serve replica. It relays to a whole server, so every route, limit and check is that server's."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import os
import threading
from typing import AsyncIterator, Collection, Sequence

import aiohttp
import ray
from ray import serve
from yarl import URL

from ...runtime.errors import EngineboxError
from ...server.errors import errors_at
from ..settings.fields import Settings
from .local_server import LocalServer
from .messages import HOP_HEADERS, Call, Head

logger = logging.getLogger("ray.serve")

_POLL_SECONDS = 0.2
# Ray's proxy adds its own.
_PROXY_HEADERS = ("date", "server", "x-request-id")


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        self._name = serve.get_replica_context().replica_id.unique_id
        if settings.threads is None:
            # Left alone, each replica on a machine would take all of its cores.
            cores = int(ray.get_runtime_context().get_assigned_resources().get("CPU", 0))
            settings = dataclasses.replace(settings, threads=max(1, cores))
        self._server = LocalServer(settings, self._name)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding", "Content-Type"),
            auto_decompress=False,
        )
        while not await self._answers("/health/ready"):
            if self._server.process.poll() is not None:
                await self._session.close()
                raise EngineboxError(self._server.why_it_ended())
            await asyncio.sleep(_POLL_SECONDS)
        threading.Thread(target=self._exit_with_server, daemon=True).start()

    async def check_health(self) -> None:
        if not await self._answers("/health"):
            raise EngineboxError("The replica's server fails its health check.")

    async def relay(
        self, call: Call, *, digests: Sequence[bytes], failed: Collection[str], home: str | None
    ) -> AsyncIterator[Head | bytes]:
        """The keyword arguments are for the router."""
        url = URL(self._server.url + call.target, encoded=True)
        errors = errors_at(url.path)
        async with contextlib.AsyncExitStack() as stack:
            try:
                reply = await stack.enter_async_context(
                    self._session.request(
                        call.method, url, headers=call.headers, data=call.body or None, allow_redirects=False
                    )
                )
                body = None if reply.content_type == errors.stream_format.content_type else await reply.read()
            except aiohttp.ClientError:
                refusal = errors.body(503, "A replica has stopped. Try again.")
                yield Head(self._name, 503, [("content-type", "application/json")], refusal)
                return

            dropped = HOP_HEADERS.union(_PROXY_HEADERS)
            headers = [(name, value) for name, value in reply.headers.items() if name.lower() not in dropped]
            yield Head(self._name, reply.status, headers, body)
            if body is None:
                async for events in _whole_events(reply.content.iter_any(), errors.stream_format.event_end):
                    yield events

    async def metrics(self) -> tuple[str, str]:
        async with self._session.get(f"{self._server.url}/metrics", raise_for_status=True) as reply:
            return self._name, await reply.text()

    async def _answers(self, path: str) -> bool:
        try:
            async with self._session.get(self._server.url + path) as reply:
                return bool(reply.status == 200)
        except aiohttp.ClientError:
            return False

    def _exit_with_server(self) -> None:
        """Ray stops routing to a dead actor at once, but to an unhealthy one only after several checks."""
        self._server.process.wait()
        logger.error("%s", self._server.why_it_ended())
        os._exit(1)


async def _whole_events(pieces: AsyncIterator[bytes], event_end: bytes) -> AsyncIterator[bytes]:
    """If the replica dies, the gateway can then follow the last event with an error."""
    pending = b""
    async for piece in pieces:
        events, end, pending = (pending + piece).rpartition(event_end)
        if end:
            yield events + end
