"""Generation in the caller's own process, with no HTTP."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Sequence, Union

from .backends import open_backend
from .engine import Engine
from .errors import EngineboxError, RequestError
from .frontend.admission import Admission
from .frontend.chat import ChatEncoder
from .frontend.output_collector import Completion, Transcript
from .grammars import Grammar
from .guides import Guides
from .messages import Abort
from .options import EngineOptions
from .params import SamplingParams
from .resolve import resolve_bundle
from .tokenizer import Tokenizer

Prompt = Union[str, Sequence[int]]

_DEFAULTS = SamplingParams()


@dataclass(frozen=True)
class Result:
    prompt_token_ids: list[int]
    choices: list[Completion]

    @property
    def text(self) -> str:
        return self.choices[0].text


class LLM:
    """A loaded bundle. Options are the engine flags of `enginebox serve`, spelt with underscores."""

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        *,
        chat_template: str | None = None,
        allow_control_tokens: bool = False,
        **options: Any,
    ):
        engine_options = EngineOptions(**options)
        opened = resolve_bundle(bundle)
        self._tokenizer = Tokenizer(opened)
        self._max_model_len = engine_options.context_length(opened.manifest.geometry)
        self._chat = ChatEncoder(
            opened, self._tokenizer, self._max_model_len, chat_template, allow_control_tokens
        )
        self._guides = Guides(opened)
        self._backend = open_backend(opened, engine_options)
        self._engine = Engine(self._backend, opened, engine_options)
        self._admission = Admission(opened.manifest, self._backend.capacity, engine_options.seed)
        self._live: dict[int, Transcript] = {}
        self._ended: list[int] = []
        # Whichever caller holds it steps the engine for all.
        self._lock = threading.RLock()
        self._closed = False

    def generate(self, prompts: str | Sequence[Prompt], params: SamplingParams = _DEFAULTS) -> list[Result]:
        """Continue each prompt, as one batch. A prompt is text or token ids."""
        batch = [prompts] if isinstance(prompts, str) else prompts
        grammar = self._grammar(params)
        return self._run([self._continuation(prompt, params, grammar) for prompt in batch])

    def chat(self, messages: Sequence[Mapping[str, Any]], params: SamplingParams = _DEFAULTS) -> Result:
        for message in messages:
            content = message.get("content")
            if isinstance(content, list) and any(part.get("type") != "text" for part in content):
                raise RequestError(
                    "LLM.chat takes only text. Send pictures to `enginebox serve`.", "messages"
                )
        job = self._admission.admit(
            self._chat.encode(messages), params, "messages", grammar=self._grammar(params)
        )
        return self._run([Transcript(job, params, self._tokenizer, continues_prompt=False)])[0]

    def stream(self, prompt: Prompt, params: SamplingParams = _DEFAULTS) -> Iterator[Completion]:
        """Yield each choice's output piece by piece. Closing the iterator ends the request."""
        return self._pieces(self._continuation(prompt, params, self._grammar(params)))

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._backend.close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _grammar(self, params: SamplingParams) -> str | None:
        if params.structured_outputs is None:
            return None
        grammar = Grammar("structured_outputs")
        text = grammar.finish(grammar.structured(params.structured_outputs))
        self._guides.compile(text, grammar.request_field)  # so that a wrong one is refused at once
        return text

    def _continuation(self, prompt: Prompt, params: SamplingParams, grammar: str | None) -> Transcript:
        job = self._admission.admit(self._ids(prompt), params, grammar=grammar)
        text = prompt if isinstance(prompt, str) else None
        return Transcript(job, params, self._tokenizer, continues_prompt=True, prompt_text=text)

    def _ids(self, prompt: Prompt) -> Sequence[int]:
        if isinstance(prompt, str):
            self._tokenizer.check_could_fit(len(prompt), self._max_model_len, "prompt")
            return self._tokenizer.encode(prompt)
        if isinstance(prompt, int):
            raise TypeError("generate takes a list of prompts: wrap a prompt of token ids in a list.")
        return prompt

    def _run(self, transcripts: list[Transcript]) -> list[Result]:
        for transcript in transcripts:
            self._start(transcript)
        try:
            for transcript in transcripts:
                while self._advance(transcript):
                    pass
            return [Result(transcript.job.prompt, transcript.take()) for transcript in transcripts]
        finally:
            self._ended.extend(transcript.job.id for transcript in transcripts)

    def _pieces(self, transcript: Transcript) -> Iterator[Completion]:
        self._start(transcript)
        try:
            unfinished = True
            while unfinished:
                with self._lock:
                    unfinished = self._advance(transcript)
                    pieces = transcript.take()
                yield from pieces
        finally:
            self._ended.append(transcript.job.id)

    def _start(self, transcript: Transcript) -> None:
        with self._lock:
            self._live[transcript.job.id] = transcript
            self._engine.add(transcript.job)

    def _advance(self, transcript: Transcript) -> bool:
        """Take a step for `transcript`, and say whether it needs another."""
        with self._lock:
            if self._closed:
                raise EngineboxError("This LLM has been closed. Make a new one.")
            if not transcript.done:
                self._step()
            if transcript.error is not None:
                raise EngineboxError(transcript.error)
            return not transcript.done

    def _step(self) -> None:
        # Aborts wait for a step's start, since the collector can close a stream in the middle of one.
        while self._ended:
            job_id = self._ended.pop()
            self._engine.abort(Abort(job_id))
            del self._live[job_id]
        for event in self._engine.step():
            abort = self._live[event.job].feed(event)
            if abort:
                self._engine.abort(abort)
