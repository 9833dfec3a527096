"""Describes the two deployments to Ray Serve."""

from __future__ import annotations

from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from .gateway import Gateway
from .options import ClusterOptions
from .replica import Replica
from .router import PrefixRouter

# Ray admits a little more than a server does, so that the server's own 429 is the one that clients see.
_SPARE_REQUESTS = 16
# A gateway only relays, so it never holds a request back.
_GATEWAY_REQUESTS = 100_000
_MAX_GATEWAYS = 2


def application(options: ClusterOptions) -> Any:
    settings = options.settings
    # Each server logs its own requests, and honours disable_log_requests.
    shared = {
        "graceful_shutdown_timeout_s": settings.drain_timeout,
        "logging_config": {"enable_access_log": False, "encoding": settings.log_format.upper()},
    }
    replica = serve.deployment(Replica).options(
        num_replicas=options.num_replicas,
        ray_actor_options={"num_cpus": options.num_cpus, "num_gpus": options.num_gpus},
        max_ongoing_requests=settings.max_num_seqs + settings.max_queued_requests + _SPARE_REQUESTS,
        max_queued_requests=settings.max_queued_requests + _SPARE_REQUESTS,
        request_router_config=RequestRouterConfig(request_router_class=PrefixRouter),
        **shared,
    )
    gateway = serve.deployment(Gateway).options(
        num_replicas=min(options.num_replicas, _MAX_GATEWAYS),
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_GATEWAY_REQUESTS,
        **shared,
    )
    return gateway.bind(replica.bind(settings))
