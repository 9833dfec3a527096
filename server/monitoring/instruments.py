"""The Prometheus metrics. Their names, labels and buckets are public: see docs/operations.md."""

from __future__ import annotations

from typing import Any, Iterable, Sequence, get_args

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector

from .ignored import OTHER_FIELD
from .reports import Outcome, RefusalReason

_PREFIX = "enginebox"
_MILLISECONDS_BETWEEN_TOKENS = (1, 2.5, 5, 7.5, 10, 15, 25, 50, 75, 100, 150, 250, 500, 1000, 2500, 10000)
_TOKEN_GAPS = tuple(milliseconds / 1000 for milliseconds in _MILLISECONDS_BETWEEN_TOKENS)
_WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_SHARES = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1)


class _Registered:
    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()
        self._registry = CollectorRegistry()

    def collect(self) -> Iterable[Metric]:
        return self._registry.collect()

    def _gauge(self, name: str, description: str) -> Gauge:
        return Gauge(name, description, namespace=_PREFIX, registry=self._registry)

    def _counter(self, name: str, description: str, labels: Sequence[str] = ()) -> Counter:
        return Counter(name, description, labels, namespace=_PREFIX, registry=self._registry)

    def _labelled_counter(self, name: str, description: str, label: str, values: Any) -> Counter:
        """`values` is a Literal type. Each value starts at 0, or `rate()` would miss its first event."""
        counter = self._counter(name, description, [label])
        for value in get_args(values):
            counter.labels(value)
        return counter

    def _histogram(self, name: str, description: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(name, description, namespace=_PREFIX, registry=self._registry, buckets=buckets)


class ServerInstruments(_Registered):
    def __init__(self) -> None:
        super().__init__()
        self.refusals = self._labelled_counter(
            "requests_refused", "Requests turned away before they start.", "reason", RefusalReason
        )
        self.ignored_fields = self._counter(
            "ignored_fields", "Request fields and schema keywords that had no effect.", ["field"]
        )
        self.ignored_fields.labels(OTHER_FIELD)
        ProcessCollector(registry=self._registry)


class Instruments(_Registered):
    """Of one model."""

    def __init__(self, engine_pid: int) -> None:
        super().__init__()

        self.running = self._gauge("requests_running", "Requests in the running batch.")
        self.waiting = self._gauge("requests_waiting", "Requests waiting for room in it.")
        self.kv_usage = self._gauge("kv_cache_usage_ratio", "The share of KV blocks that live requests hold.")

        self.requests = self._labelled_counter("requests", "Requests that have ended.", "outcome", Outcome)
        self.preemptions = self._counter("preemptions", "Times a request had to give up its blocks.")
        self.prompt_tokens = self._counter(
            "prompt_tokens", "Prompt tokens of the requests that have started."
        )
        self.cached_tokens = self._counter("cached_tokens", "Those of them that came from the prefix cache.")
        self.generated_tokens = self._counter("generation_tokens", "Tokens generated.")

        self.queue_time = self._histogram(
            "queue_time_seconds", "From arrival to the start of the first step.", _WAITS
        )
        self.first_token_time = self._histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _WAITS
        )
        self.inter_token_time = self._histogram(
            "inter_token_latency_seconds", "Between a request's tokens.", _TOKEN_GAPS
        )
        self.request_time = self._histogram(
            "request_duration_seconds", "From arrival to the finished reply.", _WAITS
        )
        self.cache_hit_ratio = self._histogram(
            "prefix_cache_hit_ratio", "The share of a prompt that was cached.", _SHARES
        )
        self.step_kv_usage = self._histogram(
            "step_kv_cache_usage_ratio", "The KV cache's use after each step.", _SHARES
        )

        ProcessCollector(f"{_PREFIX}_engine", lambda: engine_pid, registry=self._registry)
