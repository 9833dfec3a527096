"""The metrics that vLLM's dashboards, gateways and autoscalers read, with its names, labels and buckets."""

from __future__ import annotations

import itertools
from typing import Iterable, Iterator, Sequence, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily

from ...runtime.bundle.manifest import BLOCK_SIZE
from ...runtime.protocol import DraftCounts, FinishReason, Load
from .reports import ChoiceEnd, ModelFacts, Outcome, StepStats

# fmt: off
_FIRST_TOKEN = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560,
)
# fmt: on
_TOKEN_GAPS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_PHASES = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_STEP_TOKENS = (1, *(2**power for power in range(3, 15)))
_CHOICES = (1, 2, 5, 10, 20)

_REASON_OF_OUTCOME: dict[Outcome, str] = {"aborted": "abort", "failed": "error"}

# These are copied when the page is read, so they cost a step nothing. A metric's later names are those that
# vLLM has dropped, and that routers and autoscalers still ask for.
_COPIES = {
    "enginebox_requests_running": ["num_requests_running"],
    "enginebox_requests_waiting": ["num_requests_waiting"],
    "enginebox_kv_cache_usage_ratio": ["kv_cache_usage_perc", "gpu_cache_usage_perc"],
    "enginebox_preemptions": ["num_preemptions"],
    "enginebox_prompt_tokens": ["prompt_tokens"],
    "enginebox_generation_tokens": ["generation_tokens"],
    "enginebox_cached_tokens": ["prompt_tokens_cached", "prefix_cache_hits", "gpu_prefix_cache_hits"],
    "prefix_cache_queries": ["prefix_cache_queries", "gpu_prefix_cache_queries"],
    "inter_token_latency_seconds": ["inter_token_latency_seconds", "time_per_output_token_seconds"],
}

_DRAFT_COUNTERS = {
    "drafts": ("spec_decode_num_drafts", "Drafts that a step has checked."),
    "tokens": ("spec_decode_num_draft_tokens", "Their tokens."),
    "accepted": ("spec_decode_num_accepted_tokens", "Those of them that were right."),
}


class VllmInstruments:
    """Of one model. Each is registered bare, and gets the prefix and the model's labels in `collect`."""

    def __init__(self, model: ModelFacts) -> None:
        self._model = model
        self._registry = CollectorRegistry()
        lengths = _one_two_five(model.capacity.max_model_len)
        histogram = self._histogram

        self._describe_cache()
        self._adapters = Gauge(
            "lora_requests_info",
            "The adapters that have requests, in the labels.",
            ["max_lora", "running_lora_adapters", "waiting_lora_adapters"],
            registry=self._registry,
        )
        self._cache_queries = Counter(
            "prefix_cache_queries", "Prompt tokens looked up in the prefix cache.", registry=self._registry
        )
        self._ends = Counter(
            "request_success", "Choices that have ended.", ["finished_reason"], registry=self._registry
        )
        for reason in (*get_args(FinishReason), *_REASON_OF_OUTCOME.values()):
            self._ends.labels(reason)

        self._step_tokens = histogram("iteration_tokens_total", "Tokens that a step finished.", _STEP_TOKENS)
        self._first_token = histogram("time_to_first_token_seconds", "Arrival to first token.", _FIRST_TOKEN)
        self._token_gap = histogram("inter_token_latency_seconds", "Between two tokens.", _TOKEN_GAPS)
        self._mean_gap = histogram(
            "request_time_per_output_token_seconds", "A reply's mean time between tokens.", _TOKEN_GAPS
        )
        self._whole_time = histogram("e2e_request_latency_seconds", "Arrival to last token.", _PHASES)
        self._queue_time = histogram("request_queue_time_seconds", "Arrival to first step.", _PHASES)
        self._run_time = histogram("request_inference_time_seconds", "First step to last token.", _PHASES)
        self._prefill_time = histogram("request_prefill_time_seconds", "First step to first token.", _PHASES)
        self._decode_time = histogram("request_decode_time_seconds", "First token to last token.", _PHASES)

        self._prompt_length = histogram("request_prompt_tokens", "A prompt's tokens.", lengths)
        self._computed = histogram("request_prefill_kv_computed_tokens", "Its uncached tokens.", lengths)
        self._reply_length = histogram("request_generation_tokens", "A choice's tokens.", lengths)
        self._longest = histogram("request_max_num_generation_tokens", "The longest choice's.", lengths)
        self._max_tokens = histogram("request_params_max_tokens", "A request's max_tokens.", lengths)
        self._choices = histogram("request_params_n", "A request's n.", _CHOICES)

    def record_step(self, step: StepStats) -> None:
        if step.generated_tokens:
            self._step_tokens.observe(step.prefilled_tokens + step.generated_tokens)
        for start in step.starts if self._model.prefix_caching else ():
            self._cache_queries.inc(start.prompt_tokens)
        for seconds in step.first_token_seconds:
            self._first_token.observe(seconds)
        for seconds in step.inter_token_seconds:
            self._token_gap.observe(seconds)
        for choice in step.choice_ends:
            self._record_choice(choice)
        for job in step.job_ends:
            self._choices.observe(job.choices)
            self._longest.observe(job.longest_choice)

    def record_request(self, outcome: Outcome) -> None:
        if outcome in _REASON_OF_OUTCOME:  # the others have been counted by their choices
            self._ends.labels(_REASON_OF_OUTCOME[outcome]).inc()

    def set_adapters(self, load: Load) -> None:
        """vLLM keeps every set of labels that it has had, so gateways take the one with the latest time."""
        if self._model.max_loras:
            self._adapters.clear()
            running, waiting = ",".join(load.running_adapters), ",".join(load.waiting_adapters)
            self._adapters.labels(self._model.max_loras, running, waiting).set_to_current_time()

    def draft_counters(self, counts: DraftCounts | None) -> Iterator[Metric]:
        for field, (name, description) in _DRAFT_COUNTERS.items() if counts else ():
            yield self._published(CounterMetricFamily(name, description, getattr(counts, field)), name)

    def collect(self, ours: Iterable[Metric]) -> Iterator[Metric]:
        for family in ours:
            for name in _COPIES.get(family.name, ()):
                yield self._published(family, name)
        for family in self._registry.collect():
            for name in _COPIES.get(family.name, [family.name]):
                yield self._published(family, name)

    def _record_choice(self, choice: ChoiceEnd) -> None:
        self._ends.labels(choice.reason).inc()
        running_seconds = choice.prefill_seconds + choice.decode_seconds
        self._whole_time.observe(choice.queue_seconds + running_seconds)
        self._queue_time.observe(choice.queue_seconds)
        self._run_time.observe(running_seconds)
        self._prefill_time.observe(choice.prefill_seconds)
        self._decode_time.observe(choice.decode_seconds)
        self._mean_gap.observe(choice.decode_seconds / max(choice.generated_tokens - 1, 1))
        self._prompt_length.observe(choice.prompt_tokens)
        self._computed.observe(choice.prompt_tokens - choice.cached_tokens)
        self._reply_length.observe(choice.generated_tokens)
        if choice.max_tokens:
            self._max_tokens.observe(choice.max_tokens)

    def _describe_cache(self) -> None:
        blocks = self._model.capacity.num_blocks
        facts = {
            "block_size": BLOCK_SIZE,
            "num_gpu_blocks": blocks,
            "kv_cache_size_tokens": blocks * BLOCK_SIZE,
            "enable_prefix_caching": self._model.prefix_caching,
        }
        info = Gauge("cache_config_info", "The KV cache, in the labels.", facts, registry=self._registry)
        info.labels(**facts).set(1)

    def _histogram(self, name: str, description: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(name, description, registry=self._registry, buckets=buckets)

    def _published(self, family: Metric, name: str) -> Metric:
        copy = Metric(f"vllm:{name}", family.documentation, family.type)
        labels = {"model_name": self._model.name, "engine": "0"}
        for sample in family.samples:
            suffix = sample.name[len(family.name) :]
            copy.add_sample(copy.name + suffix, {**labels, **sample.labels}, sample.value)
        return copy


def _one_two_five(limit: int) -> list[int]:
    bounds = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    return list(itertools.takewhile(lambda bound: bound <= limit, bounds))
