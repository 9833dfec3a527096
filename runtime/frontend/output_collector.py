"""Turns one job's engine events into deltas: detokenises, watches for stop strings and parses chat replies."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field
from typing import Callable, Collection, NamedTuple, Sequence

from ..protocol import Abort, Ended, Event, FinishReason, Job, Pooled, Scored, Started, Token, TopLogprobs
from ..sampling.params import SamplingParams
from ..text.detokenizer import Detokenizer
from ..text.tokenizer import Tokenizer
from .deltas import Delta, Logprob, Usage
from .reply_parser import ReplyParser


@dataclass
class _Choice:
    index: int
    detokenizer: Detokenizer
    parser: ReplyParser | None
    token_offsets: list[int] = field(default_factory=list)
    """Where each token starts in the text."""


class Ending(NamedTuple):
    reason: FinishReason
    tokens: int


class OutputCollector:
    """A stream calls `take` after every step and a whole reply calls it once, so the two always agree."""

    def __init__(
        self,
        job: Job,
        params: SamplingParams,
        tokenizer: Tokenizer,
        continues_prompt: bool,
        prompt_text: str | None = None,
        new_parser: Callable[[], ReplyParser] | None = None,
        shown_tokens: Collection[int] = (),
        grammar_exempts_reasoning: bool = False,
        unenforced: Collection[str] = (),
    ) -> None:
        """Output that `continues_prompt` keeps its leading space. `shown_tokens` are control tokens to decode."""
        self.job = job
        self.grammar_exempts_reasoning = grammar_exempts_reasoning
        self.unenforced = unenforced
        """The paths of the keywords in the request's schemas that the reply may break."""
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        """Of the choices whose last delta has been taken."""
        self.endings: list[Ending] = []
        """One for each choice that has ended, in that order."""
        self.error: str | None = None
        self.pooled = b""
        """The vector of a model that embeds or scores, which gives no deltas."""
        self._tokenizer = tokenizer
        # A grammar constrains every character, so a leading space that it demands must not be dropped.
        starts_text = not (params.structured_outputs or (continues_prompt and tokenizer.has_text(job.prompt)))
        self._unfinished: dict[int, _Choice] = {}
        for index in range(job.n):
            detokenizer = Detokenizer(tokenizer, params, starts_text, not continues_prompt, shown_tokens)
            self._unfinished[index] = _Choice(index, detokenizer, new_parser() if new_parser else None)
        self._pending: dict[int, tuple[Delta, _Choice]] = {}
        self._echo = ""
        self._prompt_offsets: list[int] = []
        self._prompt_logprobs: list[Logprob] = []
        if params.echo:
            self._echo, self._prompt_offsets = _spell_prompt(job.prompt, prompt_text, params, tokenizer)
            self._score_prompt(None, None)

    @property
    def done(self) -> bool:
        return not self._unfinished or self.error is not None

    def feed(self, event: Event) -> Abort | None:
        """Returns an Abort to send to the engine if a stop string ended a choice: the engine sees no text."""
        if isinstance(event, Token):
            return self._add_token(event)
        if isinstance(event, Started):
            self.cached_tokens = event.cached_tokens
        elif isinstance(event, Scored):
            for logprob, top in zip(event.logprobs, event.top):
                self._score_prompt(logprob, top)
        elif isinstance(event, Ended):
            for choice in self._unfinished.values():
                self._pending_delta(choice).finish_reason = "length"
                self.endings.append(Ending("length", 0))
            self._unfinished.clear()
        elif isinstance(event, Pooled):
            self.pooled = event.vector
            self.endings.append(Ending("stop", 0))
            self._unfinished.clear()
        else:
            self.error = event.message
        return None

    def take(self) -> list[Delta]:
        """Everything since the last call, as one delta for each choice that has something new."""
        deltas = []
        for _, (delta, choice) in sorted(self._pending.items()):
            text = choice.detokenizer.take()
            delta.text += text
            if choice.parser:
                delta.parts = choice.parser.feed(text, is_last=delta.finish_reason is not None)
                if delta.finish_reason == "stop" and choice.parser.made_calls:
                    delta.finish_reason = "tool_calls"
                if delta.finish_reason:
                    self.reasoning_tokens += bisect.bisect_left(
                        choice.token_offsets, choice.parser.reasoning_length
                    )
            deltas.append(delta)
        self._pending.clear()
        return deltas

    def _pending_delta(self, choice: _Choice) -> Delta:
        if choice.index not in self._pending:
            delta = Delta(choice.index, logprobs=None if self.job.logprobs is None else [])
            if not choice.token_offsets:
                delta.text = self._echo
                if delta.logprobs is not None:
                    delta.logprobs += self._prompt_logprobs
            self._pending[choice.index] = delta, choice
        return self._pending[choice.index][0]

    def _add_token(self, token: Token) -> Abort | None:
        choice = self._unfinished.get(token.choice)
        if choice is None:
            return None  # a stop string ended it, and the engine had not yet received the Abort
        detokenizer = choice.detokenizer
        delta = self._pending_delta(choice)
        delta.token_ids.append(token.token_id)
        if delta.logprobs is not None:
            offset = len(self._echo) + detokenizer.length
            delta.logprobs.append(self._logprob(token.token_id, token.logprob, token.top, offset))
        self.completion_tokens += 1
        choice.token_offsets.append(detokenizer.length)

        # A stop token counts as a token, but is not part of the text.
        may_stop = len(choice.token_offsets) > self.job.min_tokens
        met_stop_string = token.finish_reason != "stop" and detokenizer.push(token.token_id, may_stop)
        reason: FinishReason | None = "stop" if met_stop_string else token.finish_reason
        delta.finish_reason = reason
        if reason:
            self.endings.append(Ending(reason, len(choice.token_offsets)))
            detokenizer.end()
            delta.stop_string = detokenizer.stop_string
            del self._unfinished[token.choice]
        return Abort(self.job.id, token.choice) if met_stop_string and not token.finish_reason else None

    def _score_prompt(self, logprob: float | None, top: TopLogprobs | None) -> None:
        index = len(self._prompt_logprobs)
        entry = self._logprob(self.job.prompt[index], logprob, top, self._prompt_offsets[index])
        self._prompt_logprobs.append(entry)

    def _logprob(self, token_id: int, logprob: float | None, top: TopLogprobs | None, offset: int) -> Logprob:
        spell = self._tokenizer.token_bytes
        others = tuple(Logprob(other, spell(other), value) for other, value in top or ())
        return Logprob(token_id, spell(token_id), logprob, others, offset)


def total_usage(outputs: Sequence[OutputCollector]) -> Usage:
    return Usage(
        prompt_tokens=sum(len(output.job.prompt) for output in outputs),
        cached_tokens=sum(output.cached_tokens for output in outputs),
        completion_tokens=sum(output.completion_tokens for output in outputs),
        reasoning_tokens=sum(output.reasoning_tokens for output in outputs),
    )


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
