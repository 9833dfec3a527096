"""Generation, embedding and scoring in the caller's own process, with no HTTP."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from typing import Any, Collection, Iterator, Mapping, Optional, Sequence, Union, overload

from .backends import open_backend
from .engine.drafts.loading import open_draft_model
from .engine.engine import Engine
from .errors import EngineboxError, RequestError
from .frontend.chat import ChatEncoder
from .frontend.chat_dicts import read_messages, read_tool_choice, read_tools
from .frontend.deltas import Delta, group_parts
from .frontend.frontend import Frontend
from .frontend.options import FrontendOptions
from .frontend.output_collector import OutputCollector
from .frontend.request import (
    ChatRequest,
    CompletionRequest,
    Conversation,
    EmbedRequest,
    Prompt,
    ScoreRequest,
    ToolCall,
    Truncation,
)
from .lora.adapters import with_adapters
from .options import EngineOptions, lora_module_text
from .protocol import Abort
from .resolve import resolve_bundle, with_draft_bundle
from .results import Completion, Embedding, Result, Score
from .sampling.params import SamplingParams
from .text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]
Params = Union[SamplingParams, Sequence[SamplingParams], None]
Adapters = Union[str, Sequence[Optional[str]], None]


class LLM:
    """A loaded model. Options are the engine flags of `enginebox serve`, spelt with underscores."""

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        bundle: str | os.PathLike[str] | None = None,
        tensor_parallel_size: int | None = None,
        chat_template: str | None = None,
        allow_control_tokens: bool = False,
        allowed_media_domains: Collection[str] = (),
        lora_modules: Mapping[str, str | os.PathLike[str]] | None = None,
        **options: Any,
    ):
        """`model` is a bundle, a checkpoint folder or a hub name. `bundle` is another name for it."""
        named = model if bundle is None else bundle
        if named is None or (model is not None and bundle is not None):
            raise TypeError("LLM takes one model: a bundle, a checkpoint folder or a hub name.")
        if isinstance(allowed_media_domains, str):
            raise TypeError("allowed_media_domains takes a list of hosts.")
        if not isinstance(lora_modules or {}, Mapping):
            raise TypeError("lora_modules takes a dictionary from names to folders or hub names.")
        modules = [lora_module_text(name, os.fspath(path)) for name, path in (lora_modules or {}).items()]
        engine_options = with_adapters(EngineOptions(lora_modules=modules, **options))
        opened = resolve_bundle(named, tensor_parallel_size, engine_options)
        max_model_len = engine_options.context_length(opened.manifest.geometry)
        encoder = ChatEncoder(opened, Tokenizer(opened), max_model_len, chat_template, allow_control_tokens)
        with contextlib.ExitStack() as loaded:
            draft_model = None
            if engine_options.has_draft_model:
                draft_model, engine_options = open_draft_model(
                    opened, with_draft_bundle(engine_options, opened)
                )
                loaded.callback(draft_model.close)
            self._backend = open_backend(opened, engine_options)
            loaded.callback(self._backend.close)
            self._engine = Engine(self._backend, opened, engine_options, draft_model)
            self._loaded = loaded.pop_all()
        self._frontend = Frontend(
            encoder, self._backend.capacity, FrontendOptions(engine_options.seed, allowed_media_domains)
        )
        self._adapter_names = engine_options.adapter_names
        self._live: dict[int, OutputCollector] = {}
        self._ended: list[int] = []
        # Whichever thread holds the lock steps the engine, for all threads' requests.
        self._lock = threading.RLock()
        self._closed = False

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        params: Params = None,
        *,
        sampling_params: Params = None,
        adapter: Adapters = None,
    ) -> list[Result]:
        """Continue each prompt, as one batch. `params` is for all prompts, or is a list with one for each."""
        batch = _batch_of(prompts, "generate")
        given = _given_params(params, sampling_params)
        if isinstance(given, SamplingParams):
            requests = [CompletionRequest(batch, given)]
        else:
            requests = [CompletionRequest([prompt], own) for prompt, own in _paired(batch, given, "prompts")]
        outputs = [output for request in requests for output in self._frontend.complete(request)]
        _warn_of_unenforced(outputs)
        self._run(outputs, adapter)
        return [Result(output.job.prompt, list(map(_continuation, output.take()))) for output in outputs]

    @overload
    def chat(self, messages: Messages, params: Params = None, **options: Any) -> Result: ...

    @overload
    def chat(self, messages: Sequence[Messages], params: Params = None, **options: Any) -> list[Result]: ...

    def chat(  # type: ignore[misc]
        self,
        messages: Messages | Sequence[Messages],
        params: Params = None,
        *,
        sampling_params: Params = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        adapter: Adapters = None,
    ) -> Result | list[Result]:
        """Reply to a conversation, or to each in a list of conversations as one batch."""
        if isinstance(messages, (str, Mapping)):
            raise TypeError('chat takes a list of messages, such as [{"role": "user", "content": "Hi"}].')
        is_batch = all(isinstance(item, (list, tuple)) for item in messages)
        batch: list[Any] = list(messages) if is_batch else [messages]
        known_tools = read_tools(tools or ())
        choice = read_tool_choice(tool_choice, parallel_tool_calls)

        requests = []
        for one, own in _paired(batch, _given_params(params, sampling_params), "conversations"):
            conversation = Conversation(
                read_messages(one),
                known_tools,
                add_generation_prompt,
                continue_final_message,
                chat_template_kwargs or {},
            )
            requests.append(ChatRequest(conversation, own, choice))
        outputs = [self._frontend.chat(request) for request in requests]
        _warn_of_unenforced(outputs)
        self._run(outputs, adapter)
        results = [_chat_result(output, request.params) for output, request in zip(outputs, requests)]
        return results if is_batch else results[0]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, adapter: str | None = None
    ) -> Iterator[Completion]:
        """Yield each choice's output piece by piece. Closing the iterator ends the request."""
        (output,) = self._frontend.complete(CompletionRequest([prompt], params or SamplingParams()))
        _warn_of_unenforced([output])
        self._assign([output], adapter)
        return self._pieces(output)

    def embed(
        self,
        prompts: str | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        adapter: str | None = None,
    ) -> list[Embedding]:
        """Embed each text or list of token ids, as one batch."""
        retrieval = self._frontend.retrieval("embed")
        truncation = Truncation(truncate_prompt_tokens)
        request = EmbedRequest(_batch_of(prompts, "embed"), truncation, dimensions, normalize, prompt_name)
        outputs = list(retrieval.embed(request))
        self._run(outputs, adapter)
        vectors = retrieval.embeddings(request, outputs)
        return [Embedding(output.job.prompt, vector.tolist()) for output, vector in zip(outputs, vectors)]

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        use_activation: bool = True,
        truncate_prompt_tokens: int | None = None,
        adapter: str | None = None,
    ) -> list[Score]:
        """Score each document against the one query, or against the query in the same place."""
        retrieval = self._frontend.retrieval("score", "embed")
        first, second = ([texts] if isinstance(texts, str) else list(texts) for texts in (queries, documents))
        request = ScoreRequest(
            first, second, Truncation(truncate_prompt_tokens), use_activation=use_activation
        )
        outputs = list(retrieval.score(request))
        self._run(outputs, adapter)
        return list(map(Score, retrieval.scores(request, outputs)))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._loaded.close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _assign(self, outputs: list[OutputCollector], adapter: Adapters) -> None:
        names = [adapter] * len(outputs) if adapter is None or isinstance(adapter, str) else list(adapter)
        if len(names) != len(outputs):
            raise RequestError(
                f"There are {len(outputs)} prompts but {len(names)} adapters. Pass one for all, or one for each.",
                "adapter",
            )
        for output, name in zip(outputs, names):
            if name is not None and name not in self._adapter_names:
                known = ", ".join(self._adapter_names) or "none"
                raise RequestError(f"There is no adapter {name!r}. lora_modules has: {known}.", "adapter")
            output.job.adapter = name

    def _run(self, outputs: list[OutputCollector], adapter: Adapters) -> None:
        self._assign(outputs, adapter)
        for output in outputs:
            self._start(output)
        try:
            for output in outputs:
                while self._advance(output):
                    pass
        finally:
            self._ended.extend(output.job.id for output in outputs)

    def _pieces(self, output: OutputCollector) -> Iterator[Completion]:
        self._start(output)
        try:
            unfinished = True
            while unfinished:
                with self._lock:
                    unfinished = self._advance(output)
                    deltas = output.take()
                yield from map(_continuation, deltas)
        finally:
            self._ended.append(output.job.id)

    def _start(self, output: OutputCollector) -> None:
        with self._lock:
            self._live[output.job.id] = output
            self._engine.add(output.job)

    def _advance(self, output: OutputCollector) -> bool:
        """Steps the engine once if `output` is unfinished, and returns whether it still is."""
        with self._lock:
            if self._closed:
                raise EngineboxError("This LLM has been closed. Make a new one.")
            if not output.done:
                self._step()
            if output.error is not None:
                raise EngineboxError(output.error)
            return not output.done

    def _step(self) -> None:
        # Jobs are aborted only here, because the garbage collector can close a stream in the middle of a step.
        while self._ended:
            job_id = self._ended.pop()
            self._engine.abort(Abort(job_id))
            del self._live[job_id]
        for event in self._engine.step():
            # The events of an interrupted step come with the next, by when their job may have been aborted.
            output = self._live.get(event.job)
            if output and (abort := output.feed(event)):
                self._engine.abort(abort)


def _batch_of(prompts: str | Sequence[Prompt], method: str) -> list[Prompt]:
    batch: list[Prompt] = [prompts] if isinstance(prompts, str) else list(prompts)
    if any(isinstance(prompt, int) for prompt in batch):
        raise TypeError(f"{method} takes a list of prompts: wrap a prompt of token ids in a list.")
    return batch


def _warn_of_unenforced(outputs: Sequence[OutputCollector]) -> None:
    if paths := dict.fromkeys(path for output in outputs for path in output.unenforced):
        logger.warning("These keywords cannot be enforced, so a reply may break them: %s", ", ".join(paths))


def _given_params(params: Params, sampling_params: Params) -> SamplingParams | Sequence[SamplingParams]:
    """`sampling_params` is vLLM's name for `params`."""
    if params is not None and sampling_params is not None:
        raise TypeError("Pass params or sampling_params, not both.")
    given = sampling_params if params is None else params
    if given is None:
        return SamplingParams()
    each = given if isinstance(given, (list, tuple)) else [given]
    if not all(isinstance(one, SamplingParams) for one in each):
        raise TypeError("params must be a SamplingParams, or a list of them.")
    return given


def _paired(
    batch: list[Any], params: SamplingParams | Sequence[SamplingParams], noun: str
) -> list[tuple[Any, SamplingParams]]:
    if isinstance(params, SamplingParams):
        return [(item, params) for item in batch]
    if len(params) != len(batch):
        raise RequestError(
            f"There are {len(batch)} {noun} but {len(params)} params. Pass one for all, or one for each.",
            "params",
        )
    return list(zip(batch, params))


def _continuation(delta: Delta) -> Completion:
    return Completion(
        delta.index, delta.text, delta.token_ids, delta.logprobs, delta.finish_reason, delta.text
    )


def _chat_result(output: OutputCollector, params: SamplingParams) -> Result:
    # `text` always matches structured_outputs, so it leaves out reasoning that the grammar let through.
    text_is_content = output.grammar_exempts_reasoning and params.structured_outputs and not params.echo
    choices = []
    for delta in output.take():
        choice = _continuation(delta)
        choice.reasoning, choice.content, calls = group_parts(delta.parts)
        choice.tool_calls = [ToolCall(call.id, call.name, call.arguments) for call in calls]
        if text_is_content:
            choice.text = choice.content
        choices.append(choice)
    return Result(output.job.prompt, choices)
