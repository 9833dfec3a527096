"""Limits on what one request may multiply. Each field is bounded alone, but prompts and choices repeat it."""

from __future__ import annotations

from typing import Iterable, Iterator

from ..runtime.errors import RequestError
from ..runtime.frontend.output_collector import OutputCollector
from ..runtime.protocol import Job
from ..runtime.sampling.params import SamplingParams

MAX_CHOICES = 2048
MAX_INPUTS = 2048
MAX_POOLED_TOKENS = 1 << 21
MAX_LISTED_TOKENS = 1 << 17
MAX_ECHOED_TOKENS = 1 << 20
MAX_REPEATED_VALUES = 1 << 22
MAX_REPEATED_GRAMMAR_CHARS = 1 << 26


def check_choices(params: SamplingParams, prompts: int) -> None:
    choices = prompts * params.width
    if choices > MAX_CHOICES:
        raise RequestError(
            f"{prompts} prompts with n = {params.width} make more than {MAX_CHOICES} choices. "
            "Send them in several requests.",
            "prompt",
        )
    # The engine keeps these lists for each choice, and applies them at every step.
    lengths = {"logit_bias": len(params.logit_bias), "stop_token_ids": len(params.stop_token_ids)}
    if sum(lengths.values()) * choices > MAX_LISTED_TOKENS:
        way_out = "List fewer tokens" + (
            ", or spread the choices over several requests" if choices > 1 else ""
        )
        raise RequestError(
            f"logit_bias and stop_token_ids list {sum(lengths.values())} tokens for each of {choices} choices, "
            f"and the limit is {MAX_LISTED_TOKENS} in all. {way_out}.",
            max(lengths, key=lengths.__getitem__),
        )


def check_inputs(count: int, field: str) -> None:
    if count > MAX_INPUTS:
        raise RequestError(
            f"{field} has {count} items, and the limit is {MAX_INPUTS}. Send them in several requests.", field
        )


def within_token_limit(outputs: Iterable[OutputCollector], field: str) -> Iterator[OutputCollector]:
    """A reranker repeats the query for each document, so the body's size does not bound its tokens."""
    tokens = 0
    for output in outputs:
        tokens += len(output.job.prompt)
        if tokens > MAX_POOLED_TOKENS:
            raise RequestError(
                f"{field} comes to over {MAX_POOLED_TOKENS} tokens. Send it in several requests.", field
            )
        yield output


class RepetitionMeter:
    """Counts what a completion's jobs repeat, as they are made."""

    def __init__(self, params: SamplingParams, returns_prompt_ids: bool) -> None:
        self._params = params
        logprobs = params.logprobs + 1 if params.echo and params.logprobs is not None else 0
        self._values_per_token = logprobs + returns_prompt_ids
        self._field = "logprobs" if logprobs else "return_token_ids"
        self._tokens = 0
        self._grammar_chars = 0

    def add(self, job: Job) -> None:
        self._tokens += len(job.prompt) * job.n
        self._grammar_chars += len(job.grammar or "")
        if self._params.echo and self._tokens > MAX_ECHOED_TOKENS:
            raise _too_much(f"echo would repeat over {MAX_ECHOED_TOKENS} tokens", "echo")
        if self._tokens * self._values_per_token > MAX_REPEATED_VALUES:
            raise _too_much(
                f"{self._field} would put over {MAX_REPEATED_VALUES} values for the prompts in the reply",
                self._field,
            )
        if self._grammar_chars > MAX_REPEATED_GRAMMAR_CHARS:
            raise RequestError(
                f"The schema or grammar, repeated for each prompt, comes to over {MAX_REPEATED_GRAMMAR_CHARS} "
                "characters. Send the prompts in several requests.",
                "prompt",
            )


def _too_much(problem: str, field: str) -> RequestError:
    return RequestError(f"{problem}. Send fewer or shorter prompts at a time, or lower n.", field)
