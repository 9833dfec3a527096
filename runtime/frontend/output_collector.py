"""Collects one job's events as text. Streams take from it often, whole replies once, so the two agree."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Collection

from ..detokenizer import Detokenizer
from ..messages import Abort, Ended, Event, FinishReason, Job, Scored, Started, Token, TopLogprobs
from ..params import SamplingParams
from ..tokenizer import Tokenizer


@dataclass(frozen=True)
class Logprob:
    token_id: int
    token_bytes: bytes
    logprob: float | None
    """None only for the first token of an echoed prompt."""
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
        self,
        job: Job,
        params: SamplingParams,
        tokenizer: Tokenizer,
        continues_prompt: bool,
        prompt_text: str | None = None,
        shown_tokens: Collection[int] = (),
    ) -> None:
        """A completion continues its prompt, so it keeps a leading space; a chat reply starts afresh."""
        self.job = job
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.error: str | None = None
        self._tokenizer = tokenizer
        # A grammar speaks of every character, a leading space too.
        starts_text = not (params.structured_outputs or (continues_prompt and tokenizer.has_text(job.prompt)))
        self._open = {
            index: Detokenizer(tokenizer, params, starts_text, not continues_prompt, shown_tokens)
            for index in range(job.n)
        }
        self._lengths = [0] * job.n
        self._untaken: dict[int, tuple[Completion, Detokenizer]] = {}
        self._echo = ""
        self._prompt_offsets: list[int] = []
        self._prompt_logprobs: list[Logprob] = []
        if params.echo:
            self._echo, self._prompt_offsets = _spell_prompt(job.prompt, prompt_text, params, tokenizer)
            self._score_prompt(None, None)

    @property
    def done(self) -> bool:
        return not self._open or self.error is not None

    def feed(self, event: Event) -> Abort | None:
        """Returns what to tell the engine when a choice has ended here and the engine cannot know."""
        if isinstance(event, Token):
            return self._add_token(event)
        if isinstance(event, Started):
            self.cached_tokens = event.cached_tokens
        elif isinstance(event, Scored):
            for logprob, top in zip(event.logprobs, event.top):
                self._score_prompt(logprob, top)
        elif isinstance(event, Ended):
            for choice in list(self._open):
                self._piece(choice).finish_reason = "length"
                del self._open[choice]
        else:
            self.error = event.message
        return None

    def take(self) -> list[Completion]:
        """All that is new since the last call, merged into one piece per choice."""
        pieces = []
        for _, (piece, detokenizer) in sorted(self._untaken.items()):
            piece.text += detokenizer.take()
            pieces.append(piece)
        self._untaken.clear()
        return pieces

    def _piece(self, choice: int) -> Completion:
        if choice not in self._untaken:
            piece = Completion(choice, logprobs=None if self.job.logprobs is None else [])
            if self._lengths[choice] == 0:
                piece.text = self._echo
                if piece.logprobs is not None:
                    piece.logprobs += self._prompt_logprobs
            self._untaken[choice] = piece, self._open[choice]
        return self._untaken[choice][0]

    def _add_token(self, token: Token) -> Abort | None:
        detokenizer = self._open.get(token.choice)
        if detokenizer is None:
            return None  # the engine ran on before it heard of the stop string
        piece = self._piece(token.choice)
        piece.token_ids.append(token.token_id)
        if piece.logprobs is not None:
            offset = len(self._echo) + detokenizer.length
            piece.logprobs.append(self._logprob(token.token_id, token.logprob, token.top, offset))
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

    def _score_prompt(self, logprob: float | None, top: TopLogprobs | None) -> None:
        index = len(self._prompt_logprobs)
        entry = self._logprob(self.job.prompt[index], logprob, top, self._prompt_offsets[index])
        self._prompt_logprobs.append(entry)

    def _logprob(self, token_id: int, logprob: float | None, top: TopLogprobs | None, offset: int) -> Logprob:
        spell = self._tokenizer.token_bytes
        others = tuple(Logprob(other, spell(other), value) for other, value in top or ())
        return Logprob(token_id, spell(token_id), logprob, others, offset)


def _spell_prompt(
    ids: list[int], text: str | None, params: SamplingParams, tokenizer: Tokenizer
) -> tuple[str, list[int]]:
    """The prompt's text, and where in it each token starts."""
    controls = tokenizer.control_tokens
    typed = [token for token in controls.keys() & ids if text and controls[token].content in text]
    hides = params.skip_special_tokens or text is not None
    detokenizer = Detokenizer(tokenizer, SamplingParams(skip_special_tokens=hides), True, shown_tokens=typed)
    offsets = []
    pieces = []
    for token in ids:
        offsets.append(detokenizer.length if text is None else min(detokenizer.length, len(text)))
        detokenizer.push(token)
        pieces.append(detokenizer.take())
    detokenizer.end()
    return "".join(pieces) + detokenizer.take() if text is None else text, offsets
