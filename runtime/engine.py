"""Jobs in, token events out. One thread owns an engine, and it knows nothing of text."""

from __future__ import annotations

import contextlib
import logging
from concurrent import futures
from typing import Iterator

from .backends import Backend, Logits
from .beams import BeamSearch
from .bundle import Bundle
from .errors import DeviceError
from .guides import Guide, Guides
from .logprobs import logprobs_of, top_logprobs
from .logs import describe_fault
from .messages import Abort, Ended, Event, Failed, FinishReason, Job, Load, Scored, Started, Token
from .options import EngineOptions
from .picture_rows import PictureRows
from .plan import Plan
from .sampler import Sampler
from .scheduler import Scheduler
from .sequence import Request, Sequence
from .step import pack

logger = logging.getLogger(__name__)

_IDLE_WAIT_SECONDS = 0.005


class Engine:
    def __init__(self, backend: Backend, bundle: Bundle, options: EngineOptions) -> None:
        manifest = bundle.manifest
        self.scheduler = Scheduler(
            backend.capacity, options.enable_prefix_caching, options.speculative_tokens
        )
        self._backend = backend
        self._token_count = manifest.vocabulary.token_count
        self._sampler = Sampler(self._token_count)
        self._short_length = manifest.geometry.short_length
        self._requests: dict[int, Request] = {}
        self._searches: dict[Request, BeamSearch] = {}
        self._prompts: set[Sequence] = set()  # those that will not simply go on as they are
        self._pictures = manifest.vision and PictureRows(backend, manifest.vision)
        self._guides = Guides(bundle)
        # Grammars compile beside the steps, and their jobs join the queue when that is done.
        self._compiler = futures.ThreadPoolExecutor(1, "grammars")
        self._compiling: dict[int, tuple[Job, futures.Future[Guide]]] = {}
        self._events: list[Event] = []

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._compiling)

    def load(self) -> Load:
        scheduler = self.scheduler
        usage = 1 - scheduler.pool.free / scheduler.pool.num_blocks
        waiting = len(scheduler.waiting) + len(self._compiling)
        return Load(len(scheduler.running), waiting, usage, scheduler.preemptions)

    def add(self, job: Job) -> None:
        if job.grammar:
            self._compiling[job.id] = job, self._compiler.submit(self._guides.compile, job.grammar)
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

    def step(self) -> list[Event]:
        """A request's fault becomes its `Failed` event. This raises only if the device is unsound."""
        self._events = []
        if self._compiling:
            self._enqueue_compiled()
        plan = self.scheduler.schedule()
        for request in plan.admitted:
            if not request.started:
                request.started = True
                self._events.append(Started(request.job.id, cached_tokens=request.sequences[0].computed))
        if plan.chunks:
            self._run(plan)
        return self._events

    def _enqueue(self, job: Job, guide: Guide | None) -> None:
        is_long = self._short_length is not None and len(job.prompt) > self._short_length
        request = self._requests[job.id] = Request(job, is_long)
        request.sequences[0].guide = guide
        if job.beam_width:
            self._searches[request] = BeamSearch(job, self._token_count)
        elif job.n > 1 or job.max_tokens == 0:
            self._prompts.add(request.sequences[0])
        self._sampler.add(request.sequences[0])
        self.scheduler.waiting.append(request)

    def _enqueue_compiled(self) -> None:
        if not self._requests:
            guides = [guide for _, guide in self._compiling.values()]
            futures.wait(guides, _IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)
        for job, guide in list(self._compiling.values()):
            if guide.done():
                del self._compiling[job.id]
                with self._failing_alone(job, "Compiling the grammar"):
                    self._enqueue(job, guide.result())

    def _run(self, plan: Plan) -> None:
        try:
            logits = self._compute(plan)
        except DeviceError:
            raise
        except Exception as error:
            logger.error(
                "A step failed, so it is tried again for each request alone: %s", describe_fault(error)
            )
            for request, part in plan.by_request().items():
                with self._failing_alone(request.job, "Running the model"):
                    self._use(part, self._compute(part))
        else:
            self._use(plan, logits)

    def _compute(self, plan: Plan) -> Logits:
        step = pack(plan)
        return self._backend.run(self._pictures.added_to(step, plan) if self._pictures else step)

    def _use(self, plan: Plan, logits: Logits) -> None:
        rows = self.scheduler.commit(plan)
        for sequence in plan.scored:
            with self._failing_alone(sequence.request.job, "Scoring the prompt"):
                self._score(sequence, logits, rows[sequence])
            if sequence.pending or not sequence.request.sequences:
                del rows[sequence]
        if self._searches:
            self._search(rows, logits)
        for prompt in self._prompts & rows.keys() if self._prompts else ():
            self._begin(prompt, rows)
        self._extend(rows, logits)
        if plan.drafts:
            self._follow_drafts(plan.drafts, rows, logits)

    def _score(self, sequence: Sequence, logits: Logits, last_row: int) -> None:
        request = sequence.request
        job = request.job
        scored = Scored(job.id, [], [])
        # Rows from before a preemption may come again, and the prompt's last row scores no prompt token.
        for position in range(request.scored, min(sequence.computed + 1, len(job.prompt))):
            logprobs = logprobs_of(logits.row(last_row - (sequence.computed - position)))
            scored.logprobs.append(float(logprobs[job.prompt[position]]))
            scored.top.append(top_logprobs(logprobs[: self._token_count], job.logprobs))
        request.scored += len(scored.logprobs)
        self._events.append(scored)

    def _search(self, rows: dict[Sequence, int], logits: Logits) -> None:
        for request, search in list(self._searches.items()):
            beams = [(beam, rows.pop(beam)) for beam in request.sequences if beam in rows]
            if not beams:
                continue
            with self._failing_alone(request.job, "Beam search"):
                if search.advance(logits, beams, self.scheduler):
                    self._restart_outgrown(request.sequences)
                else:
                    self._events += search.results()
                    self.abort(Abort(request.job.id))

    def _begin(self, prompt: Sequence, rows: dict[Sequence, int]) -> None:
        """A prompt is computed once, and its one row of logits starts every choice."""
        request = prompt.request
        self._prompts.remove(prompt)
        if request.job.max_tokens == 0:
            self._events.append(Ended(request.job.id))
            self._finish(prompt)
            del rows[prompt]
        while request.sequences and len(request.sequences) < request.seats:
            sibling = self.scheduler.fork(prompt, choice=len(request.sequences))
            self._sampler.add(sibling)
            rows[sibling] = rows[prompt]

    def _extend(self, rows: dict[Sequence, int], logits: Logits) -> None:
        if rows:
            sequences = list(rows)
            self._sample(sequences, list(rows.values()), logits)
            self._restart_outgrown(sequences)

    def _sample(self, sequences: list[Sequence], rows: list[int], logits: Logits) -> None:
        picks = self._sampler.sample(logits, sequences, rows)
        failed = {sequences[index].request: message for index, message in picks.faults.items()}
        emit, tops = self._events.append, picks.top
        for sequence, token_id, logprob in zip(sequences, picks.token_ids, picks.logprobs):
            request = sequence.request
            if failed and request in failed:
                continue
            sequence.tokens.append(token_id)
            reason: FinishReason | None = None
            if token_id in request.stop_token_ids:
                reason = "stop"
            elif len(sequence.tokens) == request.max_length:
                reason = "length"
            emit(
                Token(
                    request.job.id,
                    sequence.choice,
                    token_id,
                    logprob,
                    reason,
                    tops.get(sequence) if tops else None,
                )
            )
            if reason:
                self._finish(sequence)
        for request, message in failed.items():
            self._fail(request.job, message)

    def _follow_drafts(
        self, drafts: dict[Sequence, list[int]], rows: dict[Sequence, int], logits: Logits
    ) -> None:
        """Where a draft foresaw the token just drawn, the row after it is the next step's, for free."""
        following = list(drafts)
        for index in range(max(map(len, drafts.values()))):
            following = [
                sequence
                for sequence in following
                if sequence.blocks and drafts[sequence][index : index + 1] == sequence.tokens[-1:]
            ]
            for sequence in following:
                self.scheduler.accept_draft_token(sequence)
            self._extend({sequence: rows[sequence] + index + 1 for sequence in following}, logits)
        for sequence in drafts:
            self.scheduler.drop_draft_blocks(sequence)

    def _restart_outgrown(self, sequences: list[Sequence]) -> None:
        for sequence in sequences if self._short_length else ():
            if sequence.computed == self._short_length and not sequence.request.is_long:
                self.scheduler.restart_as_long(sequence.request)

    @contextlib.contextmanager
    def _failing_alone(self, job: Job, activity: str) -> Iterator[None]:
        try:
            yield
        except DeviceError:
            raise
        except Exception as error:
            logger.error("%s failed: %s", activity, describe_fault(error))
            self._fail(job, f"{activity} failed: {error}")

    def _fail(self, job: Job, message: str) -> None:
        self.abort(Abort(job.id))
        self._events.append(Failed(job.id, message))

    def _finish(self, sequence: Sequence) -> None:
        self.scheduler.finish(sequence)
        self._prompts.discard(sequence)
        request = sequence.request
        if not request.sequences:
            del self._requests[request.job.id]
            self._searches.pop(request, None)
            self._sampler.remove(request.job)
