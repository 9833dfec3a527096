"""OpenAI's reply bodies. A chunk and a whole reply are made from the same pieces."""

from __future__ import annotations

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any, Dict

from ...runtime.frontend.output_collector import Completion, Logprob, Transcript
from .schemas import GenerationRequest

Json = Dict[str, Any]


class ReplyFormat(ABC):
    """A request has one transcript for each of its prompts, and each of those has `n` choices."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: GenerationRequest, model: str, transcripts: list[Transcript]) -> None:
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self.request = request
        self.transcripts = transcripts
        self._header = {"id": self.id, "created": int(time.time()), "model": model}
        self._first_index = {
            transcript.job.id: request.n * number for number, transcript in enumerate(transcripts)
        }

    def whole(self) -> Json:
        choices = [
            self._choice(transcript, piece, streamed=False)
            for transcript in self.transcripts
            for piece in transcript.take()
        ]
        return {**self._header, "object": self.whole_object, "choices": choices, "usage": self.usage()}

    def opening_chunks(self) -> list[Json]:
        return []

    def chunks(self, transcript: Transcript) -> list[Json]:
        # Tokens that add no text yet are worth a chunk only to those who asked about tokens.
        wants_tokens = self.request.return_token_ids or transcript.job.logprobs is not None
        return [
            self._chunk([self._choice(transcript, piece, streamed=True)])
            for piece in transcript.take()
            if piece.text or piece.finish_reason or wants_tokens
        ]

    def closing_chunks(self) -> list[Json]:
        return (
            [{**self._chunk([]), "usage": self.usage()}] if self.request.stream_options.include_usage else []
        )

    def usage(self) -> Json:
        prompt_tokens = sum(len(transcript.job.prompt) for transcript in self.transcripts)
        completion_tokens = sum(transcript.completion_tokens for transcript in self.transcripts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(transcript.cached_tokens for transcript in self.transcripts)
            },
        }

    @abstractmethod
    def _content(self, transcript: Transcript, piece: Completion, streamed: bool) -> Json: ...

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = {**self._header, "object": self.chunk_object, "choices": choices}
        return {**chunk, "usage": None} if self.request.stream_options.include_usage else chunk

    def _choice(self, transcript: Transcript, piece: Completion, streamed: bool) -> Json:
        choice = {
            "index": self._first_index[transcript.job.id] + piece.index,
            "finish_reason": piece.finish_reason,
            **self._content(transcript, piece, streamed),
        }
        if self.request.return_token_ids:
            choice["token_ids"] = piece.token_ids
        return choice


class CompletionFormat(ReplyFormat):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: GenerationRequest, model: str, transcripts: list[Transcript]) -> None:
        super().__init__(request, model, transcripts)
        self._begun: set[tuple[int, int]] = set()

    def _content(self, transcript: Transcript, piece: Completion, streamed: bool) -> Json:
        content: Json = {"text": piece.text, "logprobs": None}
        if piece.logprobs is not None:
            content["logprobs"] = {
                "tokens": [token_text(entry) for entry in piece.logprobs],
                "token_logprobs": [entry.logprob for entry in piece.logprobs],
                "top_logprobs": [_alternatives(entry) for entry in piece.logprobs],
                "text_offset": [entry.text_offset for entry in piece.logprobs],
            }
        if self.request.return_token_ids and (transcript.job.id, piece.index) not in self._begun:
            self._begun.add((transcript.job.id, piece.index))
            content["prompt_token_ids"] = transcript.job.prompt
        return content


class GenerateFormat(CompletionFormat):
    """vLLM's plain reply: each choice's text, with the prompt echoed before it."""

    def whole(self) -> Json:
        return {"text": [choice["text"] for choice in super().whole()["choices"]]}


def _alternatives(entry: Logprob) -> Json | None:
    if entry.logprob is None:
        return None
    alternatives: Json = {}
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
