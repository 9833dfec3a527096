"""The metrics by their public names, in Prometheus's text format."""

from __future__ import annotations

import itertools
from typing import Iterator, Mapping

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry
from prometheus_client.utils import floatToGoString

from .engine.client import EngineClient
from .monitoring.metrics import Histogram, Metrics

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def render(metrics: Metrics, engine: EngineClient) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(metrics, engine))
    ProcessCollector(registry=registry)
    ProcessCollector("enginebox_engine", lambda: engine.pid, registry=registry)
    return generate_latest(registry)


class _Snapshot(Collector):
    def __init__(self, metrics: Metrics, engine: EngineClient) -> None:
        self._metrics = metrics
        self._load = engine.load

    def collect(self) -> Iterator[Metric]:
        metrics, load = self._metrics, self._load
        yield _gauge("requests_running", "Requests in the running batch.", load.running)
        yield _gauge("requests_waiting", "Requests waiting for room in it.", load.waiting)
        yield _gauge(
            "kv_cache_usage_ratio", "The share of KV blocks that live requests hold.", load.kv_cache_usage
        )

        yield _labelled("requests", "Requests that have ended.", "outcome", metrics.outcomes)
        yield _labelled("requests_refused", "Requests turned away unparsed.", "reason", metrics.refusals)
        yield _counter("preemptions", "Times a request had to give up its blocks.", load.preemptions)
        yield _counter(
            "prompt_tokens", "Prompt tokens of the requests that have started.", metrics.prompt_tokens
        )
        yield _counter(
            "cached_tokens", "Those of them that came from the prefix cache.", metrics.cached_tokens
        )
        yield _counter("generation_tokens", "Tokens generated.", metrics.generated_tokens)

        yield _histogram(
            "queue_time_seconds", "From arrival to the start of the first step.", metrics.queue_time
        )
        yield _histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", metrics.first_token_time
        )
        yield _histogram(
            "inter_token_latency_seconds", "Between a request's tokens.", metrics.inter_token_time
        )
        yield _histogram(
            "request_duration_seconds", "From arrival to the finished reply.", metrics.request_time
        )
        yield _histogram(
            "prefix_cache_hit_ratio", "The share of a prompt that was cached.", metrics.cache_hit_ratio
        )
        yield _histogram(
            "step_kv_cache_usage_ratio", "The KV cache's use after each step.", metrics.step_kv_usage
        )


def _gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"enginebox_{name}", description, value)


def _counter(name: str, description: str, value: int) -> Metric:
    return CounterMetricFamily(f"enginebox_{name}", description, value)


def _labelled(name: str, description: str, label: str, counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"enginebox_{name}", description, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family


def _histogram(name: str, description: str, histogram: Histogram) -> Metric:
    bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
    buckets = list(zip(bounds, itertools.accumulate(histogram.counts)))
    return HistogramMetricFamily(f"enginebox_{name}", description, buckets, histogram.sum)
