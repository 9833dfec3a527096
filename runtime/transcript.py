"""Collects one job's events as text. Streams take from it often, whole replies once, so the two agree."""

from __future__ import annotations

from dataclasses import dataclass, field

from .detokenizer import Detokenizer
from .messages import Abort, Event, FinishReason, Job, Started, Token
from .params import SamplingParams
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class Logprob:
    token_id: int
    token_bytes: bytes
    logprob: float
    top: tuple[Logprob, ...] = ()
    """The likeliest tokens at this place, best first."""
    text_offset: int = 0


@dataclass
class Completion:
    """One choice's output or, in a stream, what was added to it."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None


class Transcript:
    def __init__(
        self, job: Job, params: SamplingParams, tokenizer: Tokenizer, continues_prompt: bool
    ) -> None:
        """A completion continues its prompt, so it keeps a leading space; a chat reply starts afresh."""
        self.job = job
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.error: str | None = None
        self._tokenizer = tokenizer
        starts_text = not (continues_prompt and tokenizer.has_text(job.prompt))
        self._open = {index: Detokenizer(tokenizer, params, starts_text) for index in range(job.n)}
        self._lengths = [0] * job.n
        self._untaken: dict[int, tuple[Completion, Detokenizer]] = {}

    @property
    def done(self) -> bool:
        return not self._open or self.error is not None

    def feed(self, event: Event) -> Abort | None:
        """Returns what to tell the engine when a choice has ended here and the engine cannot know."""
        if isinstance(event, Token):
            return self._add_token(event)
        if isinstance(event, Started):
            self.cached_tokens = event.cached_tokens
        else:
            self.error = event.message
        return None

    def take(self) -> list[Completion]:
        """All that is new since the last call, merged into one piece per choice."""
        pieces = []
        for _, (piece, detokenizer) in sorted(self._untaken.items()):
            piece.text = detokenizer.take()
            pieces.append(piece)
        self._untaken.clear()
        return pieces

    def _add_token(self, token: Token) -> Abort | None:
        detokenizer = self._open.get(token.choice)
        if detokenizer is None:
            return None  # the engine ran on before it heard of the stop string
        if token.choice not in self._untaken:
            logprobs: list[Logprob] | None = None if self.job.logprobs is None else []
            self._untaken[token.choice] = Completion(token.choice, logprobs=logprobs), detokenizer
        piece = self._untaken[token.choice][0]
        piece.token_ids.append(token.token_id)
        if piece.logprobs is not None:
            piece.logprobs.append(self._logprob(token, detokenizer.length))
        self.completion_tokens += 1
        self._lengths[token.choice] += 1

        # A stop token counts as a token, but is no part of the text.
        may_stop = self._lengths[token.choice] > self.job.min_tokens
        met_stop_string = token.finish_reason != "stop" and detokenizer.push(token.token_id, may_stop)
        piece.finish_reason = "stop" if met_stop_string else token.finish_reason
        if piece.finish_reason:
            detokenizer.end()
            del self._open[token.choice]
        return Abort(self.job.id, token.choice) if met_stop_string and not token.finish_reason else None

    def _logprob(self, token: Token, text_offset: int) -> Logprob:
        spell = self._tokenizer.token_bytes
        top = tuple(Logprob(token_id, spell(token_id), logprob) for token_id, logprob in token.top or ())
        return Logprob(token.token_id, spell(token.token_id), token.logprob, top, text_offset)
