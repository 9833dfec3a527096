"""Works out whether a checkpoint embeds or scores text, and what it does to its tokens' final states for that."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ...runtime.bundle.manifest import Activation, Pooling, Task
from ...runtime.errors import EngineboxError
from ..model.names import WeightNames
from ..model.spec import DecoderSpec
from ..tensors import Array, Tensors
from . import sentence_files
from .files import DENSE_WEIGHT_FILES, MODULES_FILE, SENTENCE_FILE, matching
from .sentence_files import DenseSettings, Module, NormalizeSettings, PoolingSettings

# Dropout does nothing outside training.
_MODULE_ORDER = re.compile(r"Transformer Pooling( Dense| Dropout)*( Normalize)?")
_UNTRAINED_FOR_A_TASK = ("Model", "ForMaskedLM", "ForPreTraining")


class Dense(NamedTuple):
    """A linear layer that follows the pooling."""

    module: str
    outputs: int
    activation: Activation
    bias: bool = True
    folder: Path | None = None
    """Where its weights are, if they are not among the model's."""


@dataclass(frozen=True)
class PoolingConfig:
    task: Task
    entry: Pooling
    dense: list[Dense]
    max_length: int
    lower_case: bool

    def applied_to(self, spec: DecoderSpec) -> DecoderSpec:
        # A decoder's last token is reached as a prompt's is, in chunks and from cached prefixes.
        whole_inputs = spec.is_encoder or self.entry.modes != ("lasttoken",)
        return replace(spec, max_positions=self.max_length, has_lm_head=False, whole_inputs=whole_inputs)

    def dense_weights(self, model_tensors: Tensors) -> dict[str, Array]:
        """As the bundle's head stores them."""
        weights = {}
        inputs = len(self.entry.modes) * self.entry.state_size
        for index, dense in enumerate(self.dense):
            tensors = Tensors([_weight_file(dense.folder)]) if dense.folder else model_tensors
            weight = tensors.read_floats(f"{dense.module}.weight", (dense.outputs, inputs))
            bias = np.zeros(dense.outputs)
            if dense.bias:
                bias = tensors.read_floats(f"{dense.module}.bias", (dense.outputs,))
            weights[f"{index}.weight"] = weight.astype(np.float32)
            weights[f"{index}.bias"] = bias.astype(np.float32)
            inputs = dense.outputs
        return weights


def read_pooling(
    folder: Path, config: Any, spec: DecoderSpec, names: WeightNames, runner: str
) -> PoolingConfig | None:
    """None for a model that generates. `config` is transformers'."""
    architecture = (config.architectures or ["Model"])[0]
    is_classifier = architecture.endswith("ForSequenceClassification")
    could_generate = not (spec.is_encoder or is_classifier)
    if runner == "generate":
        if not could_generate:
            raise EngineboxError(f"{folder} holds a {architecture}, which cannot generate. Drop --runner.")
        return None
    modules = sentence_files.read_modules(folder)
    is_pooled = any(module.kind == "Pooling" for module in modules)
    if could_generate and not is_pooled and runner == "auto":
        return None

    settings = sentence_files.read_model_settings(folder)
    transformer = sentence_files.read_transformer_settings(folder)
    limits = sentence_files.read_tokenizer_limits(folder)
    if settings.model_type not in ("SentenceTransformer", "CrossEncoder"):
        raise EngineboxError(
            f"{folder / SENTENCE_FILE} has model_type {settings.model_type}, which is not supported. Use a "
            "SentenceTransformer or a CrossEncoder."
        )
    prompts = {name: text or "" for name, text in settings.prompts.items()}
    positions = spec.encoder_positions
    entry = Pooling(
        state_size=spec.state_size,
        size=spec.state_size,
        prompts=prompts,
        default_prompt=prompts.get(settings.default_prompt_name or "", ""),
        similarity=settings.similarity_fn_name or "cosine",
        dimensions=settings.truncate_dim,
        truncation_side=limits.truncation_side,
        token_types=positions.token_types if positions else 1,
        padding_id=positions.padding_id if positions else None,
    )

    task: Task = "embed"
    dense: list[Dense] = []
    if is_classifier and not is_pooled:
        task, dense = "score", _classifier(folder, config, spec, names, modules)
        activation = _score_activation(folder, config, settings.activation_fn)
        entry = msgspec.structs.replace(entry, modes=("cls",), activation=activation)
    elif modules:
        entry, dense = _from_modules(folder, modules, entry)
    elif could_generate:  # as vLLM converts it
        entry = msgspec.structs.replace(entry, modes=("lasttoken",), normalize=True)
    elif not architecture.endswith(_UNTRAINED_FOR_A_TASK):
        raise EngineboxError(
            f"{folder} holds a {architecture}, whose head is not supported. Use an embedding model or a reranker."
        )

    size = dense[-1].outputs if dense else len(entry.modes) * spec.state_size
    entry = msgspec.structs.replace(entry, size=size, dense=tuple(each.activation for each in dense))
    stated_length = transformer.max_seq_length or limits.model_max_length or spec.max_positions
    max_length = int(min(stated_length, spec.max_positions))
    return PoolingConfig(task, entry, dense, max_length, transformer.do_lower_case)


def _from_modules(folder: Path, modules: list[Module], entry: Pooling) -> tuple[Pooling, list[Dense]]:
    kinds = [module.kind for module in modules]
    if not _MODULE_ORDER.fullmatch(" ".join(kinds)) or modules[0].path:
        raise EngineboxError(
            f"{folder / MODULES_FILE} lists {', '.join(kinds)}. Supported is a Transformer in the top folder, "
            "then Pooling, then any Dense, then perhaps Normalize. Use another model."
        )
    pooling = sentence_files.read_module(folder, modules[1], PoolingSettings)
    entry = msgspec.structs.replace(entry, modes=pooling.modes, pools_prompt=pooling.include_prompt)
    if kinds[-1] == "Normalize":
        sentence_files.read_module(folder, modules[-1], NormalizeSettings)  # refuses another input
        entry = msgspec.structs.replace(entry, normalize=True)
    return entry, [_dense(folder, module) for module in modules if module.kind == "Dense"]


def _dense(folder: Path, module: Module) -> Dense:
    settings, own_folder = sentence_files.read_module(folder, module, DenseSettings), folder / module.path
    if settings.use_residual:
        raise EngineboxError(f"{own_folder} sets use_residual, which is not supported. Use another model.")
    activation = sentence_files.activation_named(settings.activation_function, own_folder)
    return Dense("linear", settings.out_features, activation, settings.bias, own_folder)


def _classifier(
    folder: Path, config: Any, spec: DecoderSpec, names: WeightNames, modules: list[Module]
) -> list[Dense]:
    if names.classifier is None:
        raise EngineboxError(
            f"{folder} holds a {config.architectures[0]}, and only BERT, RoBERTa and XLM-R are supported as "
            "rerankers. Use one of those."
        )
    if config.num_labels != 1:
        raise EngineboxError(
            f"{folder} holds a classifier with num_labels {config.num_labels}. Use a reranker, which has one."
        )
    if len(modules) > 1:
        raise EngineboxError(
            f"{folder / MODULES_FILE} lists {modules[1].kind} after a classifier, which is not supported. "
            "Use another model."
        )
    hidden, output = names.classifier
    return [Dense(hidden, spec.hidden_size, "tanh"), Dense(output, 1, "identity")]


def _score_activation(folder: Path, config: Any, stated: str | None) -> Activation:
    """Earlier releases kept it in config.json, under one key and then another."""
    name = (
        stated
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    return sentence_files.activation_named(name, folder) if name else "sigmoid"


def _weight_file(folder: Path) -> Path:
    files = matching(folder, DENSE_WEIGHT_FILES)
    if not files:
        raise EngineboxError(f"{folder} has no {DENSE_WEIGHT_FILES[0]}. Download the checkpoint again.")
    return files[0]
