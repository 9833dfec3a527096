"""Translates the frontend's deltas into completion replies. The base class also serves chat."""

from __future__ import annotations

import time
import uuid
from abc import abstractmethod
from typing import Any

from msgspec import UNSET, UnsetType

from ...runtime.frontend.deltas import Delta, Logprob
from ...runtime.frontend.output_collector import OutputCollector, total_usage
from ..errors import GENERATE_ERRORS
from ..http.reply_writer import ReplyWriter, data_event, json_around, json_list
from ..stream_formats import json_line
from .reply_schemas import (
    Completion,
    CompletionChoice,
    CompletionChunk,
    CompletionLogprobs,
    GenerateResponse,
    PromptTokensDetails,
    Usage,
)
from .schemas import GenerationRequest

DONE = "[DONE]"
_DONE_EVENT = f"data: {DONE}\n\n".encode()


class OpenAIWriter(ReplyWriter):
    id_prefix: str

    def __init__(self, request: GenerationRequest, model: str, outputs: list[OutputCollector]) -> None:
        super().__init__(f"{self.id_prefix}-{uuid.uuid4().hex}", outputs, request.stream)
        self._header = self.id, int(time.time()), model
        self._returns_token_ids = request.return_token_ids
        self._streams_usage = request.stream_options.include_usage
        self._counts_every_chunk = request.stream_options.continuous_usage_stats

    def events(self, output: OutputCollector, deltas: list[Delta]) -> bytes:
        # A token that adds no text yet gets a chunk only if the client asked about tokens.
        wants_tokens = self._returns_token_ids or output.job.logprobs is not None
        usage = self._chunk_usage(output)
        events = []
        for delta in deltas:
            if delta.text or delta.finish_reason or wants_tokens:
                events.append(data_event(self._chunk([self._chunk_choice(output, delta)], usage)))
        return b"".join(events)

    def closing_events(self) -> bytes:
        usage = data_event(self._chunk([], self._usage(self.outputs))) if self._streams_usage else b""
        return usage + _DONE_EVENT

    @abstractmethod
    def _chunk(self, choices: list[Any], usage: Usage | UnsetType | None) -> Any: ...

    @abstractmethod
    def _chunk_choice(self, output: OutputCollector, delta: Delta) -> Any: ...

    def _chunk_usage(self, output: OutputCollector) -> Usage | UnsetType | None:
        """For the chunks before the last. As in vLLM, one counts only its own prompt."""
        if not self._streams_usage:
            return UNSET
        return self._usage([output]) if self._counts_every_chunk else None

    def _usage(self, outputs: list[OutputCollector]) -> Usage:
        usage = total_usage(outputs)
        total = usage.prompt_tokens + usage.completion_tokens
        return Usage(
            usage.prompt_tokens, usage.completion_tokens, total, PromptTokensDetails(usage.cached_tokens)
        )

    def _if_asked(self, token_ids: list[int]) -> list[int] | UnsetType:
        return token_ids if self._returns_token_ids else UNSET


class CompletionWriter(OpenAIWriter):
    id_prefix = "cmpl"

    def __init__(self, request: GenerationRequest, model: str, outputs: list[OutputCollector]) -> None:
        super().__init__(request, model, outputs)
        self.repeats_prompt = request.return_token_ids or getattr(request, "echo", True)  # /generate echoes
        # Choices are numbered through all prompts: the first prompt's n, then the second's.
        self._first_index = {output.job.id: request.n * number for number, output in enumerate(outputs)}
        self._sent_prompt_ids: set[int] = set()

    def whole(self) -> bytes:
        choices = (self._chunk_choice(output, delta) for output in self.outputs for delta in output.take())
        return json_around(
            choices, lambda listed: Completion(*self._header, listed, self._usage(self.outputs))
        )

    def _chunk(self, choices: list[CompletionChoice], usage: Usage | UnsetType | None) -> CompletionChunk:
        return CompletionChunk(*self._header, choices, usage)

    def _chunk_choice(self, output: OutputCollector, delta: Delta) -> CompletionChoice:
        """A whole reply's choices have the same shape."""
        index = self._first_index[output.job.id] + delta.index
        logprobs = None if delta.logprobs is None else _logprobs(delta.logprobs)
        choice = CompletionChoice(
            index, delta.text, logprobs, delta.finish_reason, self._if_asked(delta.token_ids)
        )
        if self._returns_token_ids and index not in self._sent_prompt_ids:
            self._sent_prompt_ids.add(index)
            choice.prompt_token_ids = output.job.prompt
        return choice


class GenerateWriter(CompletionWriter):
    """vLLM's plain reply: each choice's text, with the prompt echoed before it.

    Each line of a stream is such a reply, with all of the text so far.
    """

    errors = GENERATE_ERRORS

    def __init__(self, request: GenerationRequest, model: str, outputs: list[OutputCollector]) -> None:
        super().__init__(request, model, outputs)
        self._texts = [""] * request.n

    def events(self, output: OutputCollector, deltas: list[Delta]) -> bytes:
        for delta in deltas:
            self._texts[delta.index] += delta.text
        return json_line(GenerateResponse(self._texts)) if deltas else b""

    def closing_events(self) -> bytes:
        return b""

    def whole(self) -> bytes:
        return json_around(
            (delta.text for output in self.outputs for delta in output.take()), GenerateResponse
        )


def _logprobs(entries: list[Logprob]) -> CompletionLogprobs:
    return CompletionLogprobs(
        tokens=json_list(token_text, entries),
        token_logprobs=[entry.logprob for entry in entries],
        top_logprobs=json_list(_alternatives, entries),
        text_offset=[entry.text_offset for entry in entries],
    )


def _alternatives(entry: Logprob) -> dict[str, float | None] | None:
    if entry.logprob is None:
        return None
    alternatives: dict[str, float | None] = {}
    for other in (*entry.top, entry):
        # Two ids can have one spelling. The likelier keeps it.
        alternatives.setdefault(token_text(other), other.logprob)
    return alternatives


def token_text(entry: Logprob) -> str:
    try:
        return entry.token_bytes.decode()
    except UnicodeDecodeError:
        # Part of a character. OpenAI's spelling keeps such tokens apart, where U+FFFD would merge them.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token_bytes)
