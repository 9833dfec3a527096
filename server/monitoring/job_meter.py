"""Times one job by its events."""

from __future__ import annotations

from ...runtime.frontend.output_collector import OutputCollector
from ...runtime.protocol import Event, Started, Token
from .reports import ChoiceEnd, JobEnd, JobStart, StepStats


class JobMeter:
    def __init__(self, output: OutputCollector, arrived: float) -> None:
        self._output = output
        self._arrived = self._started_at = arrived
        self._first_token_at: float | None = None
        self._last_token_at = 0.0
        self._ended_choices = 0

    def measure(self, event: Event, step: StepStats) -> None:
        """Call it once the job's output has been fed the event."""
        if isinstance(event, Token):
            step.generated_tokens += 1
            now = step.ended_at
            if self._first_token_at is None:
                self._first_token_at = now
                step.first_token_seconds.append(now - self._arrived)
                step.prefilled_tokens += len(self._output.job.prompt) - self._output.cached_tokens
            elif self._last_token_at != now:  # tokens of one step have no gap between them
                step.inter_token_seconds.append(now - self._last_token_at)
            self._last_token_at = now
        elif isinstance(event, Started):
            self._started_at = max(step.began_at, self._arrived)
            waited = self._started_at - self._arrived
            step.starts.append(JobStart(waited, len(self._output.job.prompt), event.cached_tokens))
        if len(self._output.endings) > self._ended_choices:
            self._measure_endings(step)

    def _measure_endings(self, step: StepStats) -> None:
        output = self._output
        prefilled_at = self._first_token_at or step.ended_at  # an embedding has no first token
        for ending in output.endings[self._ended_choices :]:
            end = ChoiceEnd(
                ending.reason,
                queue_seconds=self._started_at - self._arrived,
                prefill_seconds=prefilled_at - self._started_at,
                decode_seconds=step.ended_at - prefilled_at,
                prompt_tokens=len(output.job.prompt),
                cached_tokens=output.cached_tokens,
                generated_tokens=ending.tokens,
                max_tokens=output.job.max_tokens,
            )
            step.choice_ends.append(end)
        self._ended_choices = len(output.endings)
        if output.done:
            step.job_ends.append(JobEnd(output.job.n, max(ending.tokens for ending in output.endings)))
