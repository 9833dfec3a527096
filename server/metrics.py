"""Prometheus metrics."""

from __future__ import annotations

from typing import Iterator

from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .engine_client import EngineClient
from .replies import Json


class Metrics(Collector):
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._requests = Counter(
            "enginebox_requests", "Requests that have ended.", ["outcome"], registry=self._registry
        )
        self._prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of ended requests.")
        self._cached_tokens = self._counter("cached_tokens", "Those of them that came from the prefix cache.")
        self._generated_tokens = self._counter("generation_tokens", "Tokens generated for ended requests.")

    def record(self, outcome: str, usage: Json) -> None:
        self._requests.labels(outcome).inc()
        self._prompt_tokens.inc(usage["prompt_tokens"])
        self._cached_tokens.inc(usage["prompt_tokens_details"]["cached_tokens"])
        self._generated_tokens.inc(usage["completion_tokens"])

    def collect(self) -> Iterator[Metric]:
        load = self._engine.load
        yield GaugeMetricFamily("enginebox_requests_running", "Requests in the running batch.", load.running)
        yield GaugeMetricFamily(
            "enginebox_requests_waiting", "Requests waiting for room in it.", load.waiting
        )
        yield GaugeMetricFamily(
            "enginebox_kv_cache_usage_ratio",
            "The share of KV blocks that live requests hold.",
            load.kv_cache_usage,
        )
        yield CounterMetricFamily(
            "enginebox_preemptions", "Times a request had to give up its blocks.", load.preemptions
        )

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _counter(self, name: str, description: str) -> Counter:
        return Counter(f"enginebox_{name}", description, registry=self._registry)
