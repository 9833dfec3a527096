"""Updates and renders the Prometheus metrics, which instruments.py and vllm_instruments.py define.

Those are imported on first use, so that start-up does not wait for prometheus_client to load.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections import Counter
from typing import TYPE_CHECKING, Iterable

from ...runtime.protocol import Load
from .reports import ModelFacts, Outcome, RefusalReason, StepStats

if TYPE_CHECKING:
    from prometheus_client import Metric

    from .instruments import Instruments, ServerInstruments
    from .vllm_instruments import VllmInstruments

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class ServerMetrics:
    """The page of metrics, and those that belong to no model."""

    def __init__(self) -> None:
        # Deployments of vLLM often set this. It would move our counters into files that outlive the process.
        for name in ("PROMETHEUS_MULTIPROC_DIR", "prometheus_multiproc_dir"):
            os.environ.pop(name, None)
        self._models: dict[str | None, Metrics] = {}

    def add_model(self, label: str | None, model: ModelFacts) -> Metrics:
        self._models[label] = Metrics(model)
        return self._models[label]

    def record_refusal(self, reason: RefusalReason) -> None:
        self._instruments.refusals.labels(reason).inc()

    def record_ignored(self, labels: Iterable[str]) -> None:
        for label, count in Counter(labels).items():
            self._instruments.ignored_fields.labels(label).inc(count)

    def render(self) -> bytes:
        own = self._instruments.collect()
        sources = {label: model.collect() for label, model in self._models.items()}
        sources[None] = itertools.chain(sources.get(None, ()), own)
        from .labelling import labelled_page

        return labelled_page("model_name", sources)

    @functools.cached_property
    def _instruments(self) -> ServerInstruments:
        from .instruments import ServerInstruments

        return ServerInstruments()


class Metrics:
    """Of one model."""

    def __init__(self, model: ModelFacts) -> None:
        self.load = Load()
        """As the engine last told it."""
        self.unread_jobs = 0
        """The engine reads new jobs only between steps. Until then they wait too, and it cannot say so."""
        self._model = model
        self._preemptions = 0

    def record_step(self, step: StepStats) -> None:
        instruments, load = self._instruments, step.load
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
        self._vllm.record_step(step)

    def record_request(self, outcome: Outcome, seconds: float) -> None:
        self._instruments.requests.labels(outcome).inc()
        if outcome == "finished":
            self._instruments.request_time.observe(seconds)
        self._vllm.record_request(outcome)

    def collect(self) -> Iterable[Metric]:
        instruments = self._instruments
        instruments.running.set(self.load.running)
        instruments.waiting.set(self.load.waiting + self.unread_jobs)
        instruments.kv_usage.set(self.load.kv_cache_usage)
        self._vllm.set_adapters(self.load)
        ours = list(instruments.collect())
        return [*ours, *self._vllm.collect(ours), *self._vllm.draft_counters(self.load.drafts)]

    @functools.cached_property
    def _instruments(self) -> Instruments:
        from .instruments import Instruments

        return Instruments(self._model.engine_pid)

    @functools.cached_property
    def _vllm(self) -> VllmInstruments:
        from .vllm_instruments import VllmInstruments

        return VllmInstruments(self._model)
