"""Gives Ray Serve our ranking of the replicas."""

from __future__ import annotations

import asyncio
import contextlib
import random
import sys
from typing import Any

from ray.exceptions import RayError
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from ...server.responses.ids import home_named
from .affinity import Affinity

_PROBE_SECONDS = 0.5
_UNKNOWN_LOAD = sys.maxsize  # a replica that does not answer is the last to be tried


class PrefixRouter(RequestRouter):  # type: ignore[misc]
    """Reads the keyword arguments `digests`, `failed` and `home` of `Replica.relay`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._affinity = Affinity()
        self._probes: dict[str, asyncio.Future[None]] = {}
        self._patience: asyncio.Future[Any] | None = None

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Ray spins while all replicas are full

        hints = pending_request.kwargs
        for replica in candidate_replicas if hints.get("home") else ():
            if home_named(replica.replica_id.unique_id) == hints["home"]:
                return [[replica]]  # however busy it is, no other has the stored response

        shuffled = random.sample(candidate_replicas, len(candidate_replicas))  # equals take turns
        replicas = {replica.replica_id.unique_id: replica for replica in shuffled}
        loads = await self._loads(shuffled)
        ranking = self._affinity.rank(loads, hints.get("digests", ()), hints.get("failed", ()))
        return [[replicas[name]] for name in ranking]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._affinity.record(replica_id.unique_id, pending_request.kwargs.get("digests", ()))

    async def _loads(self, replicas: list[RunningReplica]) -> dict[str, int]:
        """Ray forgets a load after some seconds with no new request, which is when long replies are running."""
        cached = self.replica_queue_len_cache.get
        started = {
            replica.replica_id.unique_id: asyncio.ensure_future(self._probe(replica))
            for replica in replicas
            if cached(replica.replica_id) is None and replica.replica_id.unique_id not in self._probes
        }
        if started:
            self._probes.update(started)
            # Requests share this wait, and a stuck replica is not asked again, so it delays them only once.
            self._patience = asyncio.ensure_future(asyncio.wait(started.values(), timeout=_PROBE_SECONDS))
        if self._patience:
            await asyncio.shield(self._patience)
        loads = {replica.replica_id.unique_id: cached(replica.replica_id) for replica in replicas}
        return {name: _UNKNOWN_LOAD if load is None else load for name, load in loads.items()}

    async def _probe(self, replica: RunningReplica) -> None:
        try:
            with contextlib.suppress(RayError):
                load = await replica.get_queue_len(deadline_s=_PROBE_SECONDS)
                self.on_new_queue_len_info(replica.replica_id, load)
        finally:
            del self._probes[replica.replica_id.unique_id]
