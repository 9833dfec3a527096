"""Gives Ray Serve our ranking of the replicas."""

from __future__ import annotations

import random
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from .affinity import Affinity


class PrefixRouter(RequestRouter):  # type: ignore[misc]
    """Reads the keyword arguments `digests` and `failed` of `Replica.relay`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._affinity = Affinity()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Ray spins while all replicas are full

        shuffled = random.sample(candidate_replicas, len(candidate_replicas))  # equals take turns
        replicas = {replica.replica_id.unique_id: replica for replica in shuffled}
        loads = {
            name: self.replica_queue_len_cache.get(replica.replica_id) or 0
            for name, replica in replicas.items()
        }
        hints = pending_request.kwargs
        ranking = self._affinity.rank(loads, hints.get("digests", ()), hints.get("failed", ()))
        return [[replicas[name]] for name in ranking]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._affinity.record(replica_id.unique_id, pending_request.kwargs.get("digests", ()))
