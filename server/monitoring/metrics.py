"""Updates and renders the Prometheus metrics, which instruments.py defines."""

from __future__ import annotations

import functools
import itertools
import os
from types import ModuleType
from typing import TYPE_CHECKING, Callable, Iterable

from .reports import Outcome, RefusalReason, StepStats

if TYPE_CHECKING:
    from prometheus_client import Metric

    from .instruments import Instruments, ServerInstruments

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class ServerMetrics:
    """The page of metrics, and those that belong to no model."""

    def __init__(self) -> None:
        self._models: dict[str | None, Metrics] = {}

    def add_model(self, label: str | None, engine_pid: int) -> Metrics:
        self._models[label] = Metrics(engine_pid, self.record_refusal)
        return self._models[label]

    def record_refusal(self, reason: RefusalReason) -> None:
        self._instruments.refusals.labels(reason).inc()

    def render(self) -> bytes:
        own = self._instruments.collect()
        sources = {label: model.collect() for label, model in self._models.items()}
        sources[None] = itertools.chain(sources.get(None, ()), own)
        from .labelling import labelled_page

        return labelled_page("model_name", sources)

    @functools.cached_property
    def _instruments(self) -> ServerInstruments:
        return _instruments_module().ServerInstruments()


class Metrics:
    """Of one model."""

    def __init__(self, engine_pid: int, record_refusal: Callable[[RefusalReason], None]) -> None:
        self.record_refusal = record_refusal
        self._engine_pid = engine_pid
        self._preemptions = 0

    def record_step(self, step: StepStats) -> None:
        instruments, load = self._instruments, step.load
        instruments.running.set(load.running)
        instruments.waiting.set(load.waiting)
        instruments.kv_usage.set(load.kv_cache_usage)
        instruments.step_kv_usage.observe(load.kv_cache_usage)
        instruments.preemptions.inc(load.preemptions - self._preemptions)
        self._preemptions = load.preemptions
        instruments.generated_tokens.inc(step.generated_tokens)
        for start in step.starts:
            instruments.queue_time.observe(start.queue_seconds)
            instruments.prompt_tokens.inc(start.prompt_tokens)
            instruments.cached_tokens.inc(start.cached_tokens)
            instruments.cache_hit_ratio.observe(start.cached_tokens / start.prompt_tokens)
        for seconds in step.first_token_seconds:
            instruments.first_token_time.observe(seconds)
        for seconds in step.inter_token_seconds:
            instruments.inter_token_time.observe(seconds)

    def record_request(self, outcome: Outcome, seconds: float) -> None:
        self._instruments.requests.labels(outcome).inc()
        if outcome == "finished":
            self._instruments.request_time.observe(seconds)

    def collect(self) -> Iterable[Metric]:
        return self._instruments.collect()

    @functools.cached_property
    def _instruments(self) -> Instruments:
        return _instruments_module().Instruments(self._engine_pid)


def _instruments_module() -> ModuleType:
    """Imported on first use, so that start-up does not wait for prometheus_client to load."""
    # Deployments of vLLM often set this. It would move our counters into files that outlive the process.
    for name in ("PROMETHEUS_MULTIPROC_DIR", "prometheus_multiproc_dir"):
        os.environ.pop(name, None)
    from . import instruments

    return instruments
