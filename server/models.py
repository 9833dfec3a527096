"""All the models behind the port, and which of them a request is for."""

from __future__ import annotations

import dataclasses
import logging
from typing import Iterator, Sequence

from ..runtime.backends.kv_room import long_sequences_text, longest_sequence
from ..runtime.bundle.manifest import BLOCK_SIZE, Task
from ..runtime.errors import RequestError
from ..runtime.frontend.chat import ChatEncoder
from ..runtime.frontend.frontend import Frontend
from ..runtime.frontend.options import FrontendOptions
from ..runtime.options import Capacity
from ..runtime.text.tokenizer import Tokenizer
from .engine.client import EngineClient
from .engine.group import EngineGroup
from .model import ServedModel
from .monitoring.metrics import ServerMetrics
from .monitoring.reports import ModelFacts
from .starting import StartingModel, errors_about

logger = logging.getLogger(__name__)

_USES: dict[Task, str] = {
    "generate": "generates text. Use it at /v1/chat/completions or /v1/completions",
    "embed": "makes embeddings. Use it at /v1/embeddings",
    "score": "scores pairs of texts. Use it at /v1/rerank or /score",
}


class ServedModels:
    def __init__(self, starting: Sequence[StartingModel]) -> None:
        """Waits until every model has loaded."""
        self.metrics = ServerMetrics()
        self._models: list[ServedModel] = []
        engines = []
        for model in starting:
            with errors_about(model.label):
                frontend = _frontend_when_ready(model)
            metrics = self.metrics.add_model(model.label, _facts(model, frontend.capacity))
            engines.append(
                EngineClient(model.process, model.options.max_queued_requests, metrics, model.label)
            )
            served = ServedModel(model.options, frontend, engines[-1], metrics)
            self._models += [served, *map(served.with_adapter, model.process.options.adapter_names)]
        self.engines = EngineGroup(engines)

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    @property
    def names(self) -> list[str]:
        return [name for model in self for name in model.names]

    def find(self, asked: str | None, *tasks: Task) -> ServedModel:
        """The model of that name, or with no name the first that does one of `tasks`. No tasks means any."""
        suitable = [model for task in tasks for model in self if model.task == task]
        if not asked:
            model = (suitable or self._models)[0]
        elif (named := next((model for model in self if asked in model.names), None)) is not None:
            model = named
        else:
            message = f"The model '{asked}' does not exist. This server has: {', '.join(self.names)}."
            raise RequestError(message, "model", "model_not_found")
        if tasks and model.task not in tasks:
            names = ", ".join(other.names[0] for other in suitable)
            instead = (
                f"The models for this route are: {names}." if names else "No model here is for this route."
            )
            if not names and tasks == ("generate",) and model.task == "embed":
                instead += " If its checkpoint is a decoder, serve that with --runner generate."
            raise RequestError(f"The model '{model.name_for(asked)}' {_USES[model.task]}. {instead}", "model")
        return model


def _frontend_when_ready(model: StartingModel) -> Frontend:
    bundle, options, engine_options = model.bundle, model.options, model.process.options
    context_length = engine_options.context_length(bundle.manifest.geometry)
    encoder = ChatEncoder(
        bundle,
        Tokenizer(bundle),
        context_length,
        options.chat_template,
        options.allow_control_tokens,
        options.reasoning_parser,
    )
    ready = model.process.wait_until_ready()
    capacity = ready.capacity
    prefix = f"{model.label}: " if model.label else ""
    if options.fits_context and longest_sequence(capacity) < context_length:
        capacity = dataclasses.replace(capacity, max_model_len=longest_sequence(capacity))
        logger.info("%sThe context length is %d, which is what fits", prefix, capacity.max_model_len)
    _log_capacity(capacity, ready.description, prefix)
    frontend_options = FrontendOptions(
        seed=engine_options.seed,
        allowed_media_domains=options.allowed_media_domains or (),
        max_images=options.max_images,
        tool_call_parser=options.tool_call_parser,
        template_variables=options.default_chat_template_kwargs or {},
        sampling=options.override_generation_config or {},
        strict_schemas=options.strict_fields,
    )
    return Frontend(encoder, capacity, frontend_options)


def _facts(model: StartingModel, capacity: Capacity) -> ModelFacts:
    options, manifest = model.process.options, model.bundle.manifest
    return ModelFacts(
        model.options.names[0],
        model.process.pid,
        capacity,
        prefix_caching=options.enable_prefix_caching and not manifest.geometry.whole_inputs,
        max_loras=options.adapters_in_a_batch(manifest.lora) if options.adapters else None,
    )


def _log_capacity(capacity: Capacity, device: str, prefix: str) -> None:
    pool_tokens = capacity.num_blocks * BLOCK_SIZE
    logger.info("%sRunning on %s, with a KV cache of %d tokens", prefix, device, pool_tokens)
    if any(capacity.windows):
        logger.info(
            "%sSliding windows give blocks back, so it holds %s", prefix, long_sequences_text(capacity)
        )
    if capacity.max_running < capacity.max_num_seqs:
        logger.info(
            "%sMemory for recurrent state limits the batch to %d sequences", prefix, capacity.max_running
        )
    if longest_sequence(capacity) < capacity.max_model_len - 1:
        logger.warning(
            "%sThe KV cache is smaller than the context length of %d, so longer requests will be refused. "
            "See --kv-cache-tokens.",
            prefix,
            capacity.max_model_len,
        )
