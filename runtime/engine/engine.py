"""Jobs in, token events out. One thread owns an engine, and it knows nothing of text.

A step is scheduled, run and committed, and then tokens are drawn from its logits. On a GPU the engine works one
step ahead: it queues the next step before it reads this one's tokens, so the device never waits for Python.
Only the model's input tokens are passed on by the device alone. Penalties and grammar masks, which depend on
those tokens, are worked out while the model runs.
"""

from __future__ import annotations

import contextlib
import logging
import time
from concurrent import futures
from dataclasses import dataclass, field
from typing import Callable, Iterable, Iterator, NamedTuple

from ..backends import Backend, Logits
from ..backends.step import NO_ADAPTER, placeholder
from ..bundle.bundle import Bundle
from ..errors import DeviceError
from ..grammar.matcher import GrammarCompiler, GrammarMatcher
from ..options import EngineOptions
from ..protocol import Abort, Ended, Event, Failed, FinishReason, Job, Load, Pooled, Scored, Started, Token
from ..util.logs import describe_fault
from .beams import BeamSearch
from .drafts.prompt_lookup import PromptLookup
from .drafts.speculation import Proposer, Speculation
from .image_rows import ImageRows
from .packing import pack
from .pooler import Pooler
from .sampler import Answers, DrawBatch, prepare
from .schedule import Schedule
from .scheduler import Scheduler
from .sequence import Request, Sequence

logger = logging.getLogger(__name__)

_IDLE_WAIT_SECONDS = 0.005
# A turn any shorter would go on waking the vision tower's threads and refilling the caches.
_SHORTEST_IMAGE_TURN_SECONDS = 0.02


class _Scoring(NamedTuple):
    sequence: Sequence
    draws: list[int]


@dataclass
class _InFlight:
    """A step whose draws have been started, and who waits for which."""

    batch: DrawBatch
    drafts: dict[Sequence, list[int]]
    tokens: int
    sampled: dict[Sequence, int] = field(default_factory=dict)
    scored: list[_Scoring] = field(default_factory=list)
    searches: dict[Request, BeamSearch] = field(default_factory=dict)
    ended: list[Sequence] = field(default_factory=list)
    """Prompts that asked for no tokens."""
    sitting_out: int = 0
    """Sequences that cannot join the next step until the host has read their answers."""
    going_on: int = 0


class Engine:
    def __init__(
        self, backend: Backend, bundle: Bundle, options: EngineOptions, draft_model: Proposer | None = None
    ) -> None:
        manifest = bundle.manifest
        self._images = ImageRows(backend, manifest.vision) if manifest.vision else None
        self.scheduler = Scheduler(
            backend.capacity,
            options.enable_prefix_caching,
            self._images,
            manifest.geometry.whole_inputs,
            options.adapters_in_a_batch(manifest.lora),
        )
        self._speculation = None
        if options.longest_draft:
            proposer = draft_model or PromptLookup()
            self._speculation = Speculation(proposer, options.longest_draft, self.scheduler.cache)
        self._adapters = {
            adapter.name: (index, adapter.digest.encode()) for index, adapter in enumerate(options.adapters)
        }
        self._backend = backend
        self._token_count = manifest.vocabulary.token_count
        self._short_length = manifest.geometry.short_length
        self._requests: dict[int, Request] = {}
        self._searches: dict[Request, BeamSearch] = {}
        self._prompts: set[Sequence] = set()  # those that will not simply go on as they are
        self._pooler = manifest.pooling and Pooler(bundle, manifest.pooling)
        self._grammars = GrammarCompiler(bundle)
        # Grammars compile beside the steps, and their jobs join the queue when that is done.
        self._compiler = futures.ThreadPoolExecutor(1, "grammars")
        self._compiling: dict[int, tuple[Job, futures.Future[GrammarMatcher]]] = {}
        self._in_flight: _InFlight | None = None
        self._began = 0.0  # when the model began on the step in flight
        self._step_seconds = 0.0
        self._events: list[Event] = []
        self._unfinished: Schedule | None = None
        self._suspects: set[Request] = set()  # were in a failed step, and run alone until they are past it

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._compiling or self._in_flight)

    def load(self) -> Load:
        scheduler = self.scheduler
        waiting = len(scheduler.waiting) + len(self._compiling)
        load = Load(len(scheduler.running), waiting, scheduler.cache.usage, scheduler.preemptions)
        if self._adapters:
            load.running_adapters = _adapters_of(scheduler.running)
            load.waiting_adapters = _adapters_of(scheduler.waiting)
        load.drafts = self._speculation.counts if self._speculation else None
        return load

    def add(self, job: Job) -> None:
        if job.grammar:
            self._compiling[job.id] = job, self._compiler.submit(self._grammars.compile, job.grammar)
        else:
            self._enqueue(job, None)

    def abort(self, abort: Abort) -> None:
        """Ending what has already ended is no error: the caller may not have heard yet."""
        if abort.job in self._compiling:
            self._compiling.pop(abort.job)[1].cancel()
        request = self._requests.get(abort.job)
        for sequence in list(request.sequences) if request else ():
            if abort.choice in (None, sequence.choice):
                self._finish(sequence)

    def step(self, on_admission: Callable[[], None] | None = None) -> list[Event]:
        """A request's fault becomes its `Failed` event. This raises only if the device is unsound.

        `on_admission` is called before the model runs, if requests have joined the batch. Reading their prompts
        can take long, and `load` is already up to date by then.
        """
        if self._unfinished:  # an interrupt came
            self._collect()
            self.scheduler.rewind(self._unfinished)
            self._unfinished = None
        if self._compiling:
            self._enqueue_compiled()
        if self._in_flight and not self._should_run_ahead_of(self._in_flight):
            self._collect()
        if self._images and not self._backend.runs_ahead:
            # The vision tower has the same cores, so the two take turns.
            self._images.wait(max(self._step_seconds, _SHORTEST_IMAGE_TURN_SECONDS))
        schedule = self.scheduler.schedule()
        for request in schedule.admitted:
            if not request.started:
                request.started = True
                self._events.append(Started(request.job.id, cached_tokens=request.sequences[0].computed))
        if schedule.admitted and on_admission:
            on_admission()
        if schedule.chunks:
            self._unfinished = schedule
            if self._speculation:
                self._speculation.add_drafts(schedule)
            self._run(schedule)
            self._unfinished = None
        elif self._images and not self._in_flight:
            self._images.wait(_IDLE_WAIT_SECONDS)
        else:
            self._collect()
        if self._images:
            self._images.keep_only_for(self.scheduler.running)
        events, self._events = self._events, []
        return events

    def _should_run_ahead_of(self, step: _InFlight) -> bool:
        if self._speculation and self._speculation.proposer.needs_newest_tokens:
            return False
        # Running ahead halves the speed of those that sit out, so it is only worth it for a majority.
        return step.sitting_out <= step.going_on

    def _enqueue(self, job: Job, matcher: GrammarMatcher | None) -> None:
        is_long = self._short_length is not None and len(job.prompt) > self._short_length
        adapter_id, digest = (NO_ADAPTER, b"") if job.adapter is None else self._adapters[job.adapter]
        request = self._requests[job.id] = Request(job, is_long, adapter_id, digest)
        request.sequences[0].matcher = matcher
        if job.beam_width:
            self._searches[request] = BeamSearch(job)
        elif job.n > 1 or job.max_tokens == 0:
            self._prompts.add(request.sequences[0])
        if not self._pooler:
            prepare(request.sequences[0], self._token_count)
        self.scheduler.waiting.append(request)

    def _enqueue_compiled(self) -> None:
        if not self._requests:
            matchers = [matcher for _, matcher in self._compiling.values()]
            futures.wait(matchers, _IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)
        for job, matcher in list(self._compiling.values()):
            if matcher.done():
                del self._compiling[job.id]
                with self._failing_alone(job, "Compiling the grammar"):
                    self._enqueue(job, matcher.result())

    def _run(self, schedule: Schedule) -> None:
        if self._suspects and any(sequence.request in self._suspects for sequence, _ in schedule.chunks):
            self._run_each_alone(schedule)
            return
        try:
            logits = self._compute(schedule)
        except DeviceError:
            raise
        except Exception as error:
            logger.error(
                "A step failed, so it is tried again for each request alone: %s", describe_fault(error)
            )
            if self._backend.capacity.num_state_slots:  # it may have advanced them, so it cannot be repeated
                self._collect()
                self._suspects.update(self.scheduler.rewind(schedule))
            else:
                self._run_each_alone(schedule)
        else:
            self._collect()
            self._start_draws(schedule, logits)
            if not self._backend.runs_ahead:
                self._collect()

    def _run_each_alone(self, schedule: Schedule) -> None:
        self._collect()
        for request, part in schedule.by_request().items():
            if all(count == sequence.pending for sequence, count in part.chunks):
                self._suspects.discard(request)
            with self._failing_alone(request.job, "Running the model"):
                self._start_draws(part, self._compute(part))
            self._collect()

    def _compute(self, schedule: Schedule) -> Logits:
        if not self._in_flight:
            self._began = time.monotonic()
        step = pack(schedule, self._backend.capacity)
        if self._pooler:
            step = self._pooler.prepared(step, schedule)
        return self._backend.run(self._images.added_to(step, schedule) if self._images else step)

    def _start_draws(self, schedule: Schedule, logits: Logits) -> None:
        self.scheduler.commit(schedule)
        if self._pooler:
            self._pool(self._pooler, schedule, logits)
            return
        step = _InFlight(DrawBatch(self._token_count), schedule.drafts, schedule.tokens)
        for sequence, rows in schedule.rows.items():
            if sequence.is_finished:  # its last token came after this step had been scheduled
                continue
            if schedule.scored and sequence in schedule.scored:
                self._ask_for_scores(sequence, rows, step)
                if sequence.pending:
                    continue
                rows = rows[-1:]
            if self._searches and sequence.request in self._searches:
                search = step.searches[sequence.request] = self._searches[sequence.request]
                search.ask(step.batch, sequence, rows.start)
                step.sitting_out += 1
            elif sequence in self._prompts:
                self._begin(sequence, rows.start, step)
            else:
                step.sampled[sequence] = step.batch.sample(
                    sequence, rows.start, schedule.drafts.get(sequence)
                )
        if step.batch.start(logits) and self._backend.runs_ahead:
            self._add_placeholders(step)
        self._in_flight = step

    def _pool(self, pooler: Pooler, schedule: Schedule, output: Logits) -> None:
        for sequence, states in pooler.states(schedule, output):
            job = sequence.request.job
            with self._failing_alone(job, "Pooling"):
                self._events.append(Pooled(job.id, pooler.vector(job, states).tobytes()))
                self._finish(sequence)

    def _ask_for_scores(self, sequence: Sequence, rows: range, step: _InFlight) -> None:
        request = sequence.request
        job = request.job
        # Rows from before a preemption may come again, and the prompt's last row scores no prompt token.
        positions = range(request.scored, min(sequence.computed + 1, len(job.prompt)))
        draws = [
            step.batch.score(job, rows[-1] - (sequence.computed - at), job.prompt[at]) for at in positions
        ]
        request.scored += len(positions)
        step.scored.append(_Scoring(sequence, draws))

    def _begin(self, prompt: Sequence, row: int, step: _InFlight) -> None:
        """A prompt is computed once, and its one row of logits starts every choice."""
        request = prompt.request
        self._prompts.remove(prompt)
        if request.job.max_tokens == 0:
            step.ended.append(prompt)
            return
        while len(request.sequences) < request.batch_slots:
            prepare(self.scheduler.fork(prompt, choice=len(request.sequences)), self._token_count)
        for sequence in request.sequences:
            step.sampled[sequence] = step.batch.sample(sequence, row)

    def _add_placeholders(self, step: _InFlight) -> None:
        """Lets sequences join the next step before the host knows their newest token."""
        for sequence, index in step.sampled.items():
            length = len(sequence.tokens)
            if sequence in step.drafts:
                step.sitting_out += 1
            elif length + 1 < sequence.request.max_length and length != self._short_length:
                sequence.tokens.append(placeholder(index))
                step.going_on += 1

    def _collect(self) -> None:
        """Waits for the answers of the step in flight, and turns them into events."""
        step = self._in_flight
        if step is None:
            return
        answers = step.batch.wait()
        self._in_flight = None  # only now, so that an interrupt during the wait loses no tokens
        self._note_time(step)
        for sequence, draws in step.scored:
            if not sequence.is_finished:
                with self._failing_alone(sequence.request.job, "Scoring the prompt"):
                    self._report_scores(sequence.request.job, draws, answers)
        for prompt in step.ended:
            if not prompt.is_finished:
                self._events.append(Ended(prompt.request.job.id))
                self._finish(prompt)
        for request, search in step.searches.items():
            if request.sequences:
                with self._failing_alone(request.job, "Beam search"):
                    self._search(request, search, answers)
        for sequence, index in step.sampled.items():
            if sequence.is_finished:
                continue
            try:
                self._extend(sequence, index, answers)
                if step.drafts and sequence in step.drafts:
                    self._follow_draft(sequence, step.drafts[sequence], index, answers)
            except Exception as error:  # a `with` for every token would cost more than the rest of this loop
                self._fail(sequence.request.job, "Sampling", error)

    def _note_time(self, step: _InFlight) -> None:
        now = time.monotonic()
        # A step that was queued behind this one begins now.
        self._step_seconds, self._began = now - self._began, now
        if self._speculation and step.sampled:  # with no draws, nobody has waited for it
            self._speculation.proposer.note_step(step.tokens, self._step_seconds)

    def _report_scores(self, job: Job, draws: list[int], answers: Answers) -> None:
        scored = Scored(job.id, [], [])
        for index in draws:
            answers.token_id(index)
            scored.logprobs.append(answers.logprobs[index])
            scored.top.append(answers.top(index, job.logprobs))
        self._events.append(scored)

    def _search(self, request: Request, search: BeamSearch, answers: Answers) -> None:
        if search.advance(answers, self.scheduler):
            self._restart_if_outgrown(request.sequences[0])
        else:
            self._events += search.results()
            self.abort(Abort(request.job.id))

    def _extend(self, sequence: Sequence, index: int, answers: Answers) -> None:
        request = sequence.request
        job = request.job
        token_id = answers.token_id(index)
        sequence.append(token_id)
        reason: FinishReason | None = None
        if token_id in request.stop_token_ids:
            reason = "stop"
        elif len(sequence.tokens) == request.max_length:
            reason = "length"
        top = answers.top(index, job.logprobs) if job.logprobs else None
        self._events.append(Token(job.id, sequence.choice, token_id, answers.logprobs[index], reason, top))
        if reason:
            self._finish(sequence)
        elif self._short_length:
            self._restart_if_outgrown(sequence)

    def _follow_draft(self, sequence: Sequence, draft: list[int], index: int, answers: Answers) -> None:
        """Where a draft foresaw the token just drawn, the draw after it is the next step's, for free."""
        accepted = 0
        while accepted < len(draft) and sequence.blocks and draft[accepted] == sequence.tokens[-1]:
            accepted += 1
            self.scheduler.cache.commit(sequence, 1)
            self._extend(sequence, index + accepted, answers)
        self.scheduler.cache.end_draft(sequence)
        assert self._speculation is not None
        self._speculation.count(draft, accepted)

    def _restart_if_outgrown(self, sequence: Sequence) -> None:
        if self._short_length and len(sequence.tokens) > self._short_length and not sequence.request.is_long:
            self.scheduler.restart_as_long(sequence.request)

    @contextlib.contextmanager
    def _failing_alone(self, job: Job, activity: str) -> Iterator[None]:
        try:
            yield
        except DeviceError:
            raise
        except Exception as error:
            self._fail(job, activity, error)

    def _fail(self, job: Job, activity: str, error: Exception) -> None:
        logger.error("%s failed: %s", activity, describe_fault(error))
        self.abort(Abort(job.id))
        self._events.append(Failed(job.id, f"{activity} failed: {error}"))

    def _finish(self, sequence: Sequence) -> None:
        self.scheduler.finish(sequence)
        self._prompts.discard(sequence)
        request = sequence.request
        if not request.sequences:
            del self._requests[request.job.id]
            self._searches.pop(request, None)
            self._suspects.discard(request)


def _adapters_of(requests: Iterable[Request]) -> tuple[str, ...]:
    return tuple(sorted({request.job.adapter for request in requests if request.job.adapter}))
