"""Jobs in, token events out. One thread owns an engine, and it knows nothing of text."""

from __future__ import annotations

from .backends import Backend, Logits
from .bundle import Bundle
from .messages import Abort, Event, Failed, FinishReason, Job, Load, Started, Token
from .options import EngineOptions
from .sampler import Sampler
from .scheduler import Scheduler
from .sequence import Request, Sequence
from .step import pack


class Engine:
    def __init__(self, backend: Backend, bundle: Bundle, options: EngineOptions) -> None:
        manifest = bundle.manifest
        self.scheduler = Scheduler(backend.capacity, options.enable_prefix_caching)
        self._backend = backend
        self._sampler = Sampler(manifest.vocabulary.token_count)
        self._short_length = manifest.geometry.short_length or manifest.geometry.max_positions
        self._requests: dict[int, Request] = {}

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def load(self) -> Load:
        scheduler = self.scheduler
        usage = 1 - scheduler.pool.free / scheduler.pool.num_blocks
        return Load(len(scheduler.running), len(scheduler.waiting), usage, scheduler.preemptions)

    def add(self, job: Job) -> None:
        request = self._requests[job.id] = Request(job, is_long=len(job.prompt) > self._short_length)
        self._sampler.add(job)
        self.scheduler.waiting.append(request)

    def abort(self, abort: Abort) -> None:
        """Ending what has already ended is no error: the caller may not have heard yet."""
        request = self._requests.get(abort.job)
        for sequence in list(request.sequences) if request else ():
            if abort.choice in (None, sequence.choice):
                self._finish(sequence)

    def step(self) -> list[Event]:
        plan = self.scheduler.schedule()
        events: list[Event] = []
        for request in plan.admitted:
            if not request.started:
                request.started = True
                events.append(Started(request.job.id, cached_tokens=request.sequences[0].computed))
        if plan.chunks:
            logits = self._backend.run(pack(plan))
            due = self.scheduler.commit(plan)
            if due:
                self._extend(due, logits, events)
                self._restart_outgrown(due)
        return events

    def _extend(self, sequences: list[Sequence], logits: Logits, events: list[Event]) -> None:
        rows = list(range(len(sequences)))
        # A prompt is computed once, and its one row of logits starts every choice.
        for row, sequence in enumerate(sequences[:]):
            request = sequence.request
            while len(request.sequences) < request.seats:
                sequences.append(self.scheduler.fork(sequence, choice=len(request.sequences)))
                rows.append(row)

        picks = self._sampler.sample(logits, sequences, rows)
        failed = {sequences[index].request: message for index, message in picks.faults.items()}
        for index, (sequence, token_id) in enumerate(zip(sequences, picks.token_ids)):
            request = sequence.request
            if failed and request in failed:
                continue
            sequence.tokens.append(token_id)
            reason: FinishReason | None = None
            if token_id in request.stop_token_ids:
                reason = "stop"
            elif len(sequence.tokens) == request.max_length:
                reason = "length"
            logprob = picks.logprobs[index]
            events.append(
                Token(request.job.id, sequence.choice, token_id, logprob, reason, picks.top.get(index))
            )
            if reason:
                self._finish(sequence)

        for request, message in failed.items():
            self.abort(Abort(request.job.id))
            events.append(Failed(request.job.id, message))

    def _restart_outgrown(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if sequence.computed == self._short_length and not sequence.request.is_long:
                self.scheduler.restart_as_long(sequence.request)

    def _finish(self, sequence: Sequence) -> None:
        self.scheduler.finish(sequence)
        request = sequence.request
        if not request.sequences:
            del self._requests[request.job.id]
            self._sampler.remove(request.job)
