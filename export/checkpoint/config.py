"""Reads what a checkpoint says of its architecture and of how to sample from it."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from ...runtime.bundle.manifest import GenerationDefaults, Task
from ...runtime.errors import EngineboxError, RequestError
from ...runtime.sampling.params import SamplingParams
from ...trt_plugins.interface import MAX_HEAD_DIM
from ..model.families import FAMILIES, RESPELLINGS
from ..model.names import WeightNames
from ..model.spec import DecoderSpec
from ..options import ExportOptions
from . import mistral_params
from .files import config_file, read_json
from .overrides import check_overridden_keys, with_overrides
from .pooling import PoolingConfig, read_pooling
from .quantization_config import take_quantization
from .stored_config import is_mistral_layout, read_stored_config
from .unsupported import check_architecture

logger = logging.getLogger(__name__)

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Keys of generation_config.json that would change transformers' output, with the value that does not.
_UNSUPPORTED_DEFAULTS = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "frequency_penalty": 0,
    "max_new_tokens": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "presence_penalty": 0,
    "sequence_bias": None,
    "stop_strings": None,
    "suppress_tokens": None,
    "top_h": None,
    "typical_p": 1,
}


@dataclass(frozen=True)
class ModelConfig:
    spec: DecoderSpec
    names: WeightNames
    transformers_config: Any
    quantization: dict[str, Any] | None = None
    """The checkpoint's quantization_config."""
    pooling: PoolingConfig | None = None
    """Set for a model that embeds or scores."""

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else "generate"

    @property
    def model_type(self) -> str:
        return self.transformers_config.model_type

    @property
    def declared_dtype(self) -> str:
        """What config.json says. Only the tensors themselves are sure."""
        config = self.transformers_config
        declared = str(config.dtype or config.get_text_config().dtype).removeprefix("torch.")
        return declared if declared in ("float16", "bfloat16") else "float32"


def read_config(folder: Path, options: ExportOptions | None = None) -> ModelConfig:
    return read_config_file(config_file(folder), options)


def read_config_file(file: Path, options: ExportOptions | None = None) -> ModelConfig:
    options = options or ExportOptions()
    overrides = options.hf_overrides or {}
    published = read_stored_config(file)
    stored = with_overrides(published, overrides)
    check_architecture(stored, file)
    model_type = stored["model_type"]
    quantization = take_quantization(stored, file)
    try:
        respell = RESPELLINGS.get(model_type, dict)
        config = transformers.AutoConfig.for_model(**respell(stored))
        for section in (config, config.get_text_config()):
            if getattr(section, "is_causal", None) not in (None, True):
                raise EngineboxError("is_causal is false, and only causal attention is supported.")
        spec, names = FAMILIES[config.model_type](config)
    except EngineboxError as error:
        raise EngineboxError(f"In {file}, {error}") from None
    except Exception as error:  # transformers validates with exception types of its own
        reason = " ".join(str(error).split())
        raise EngineboxError(f"{file} is not a valid {model_type} config: {reason}") from None
    check_overridden_keys(published, overrides, config)
    pooling = read_pooling(file.parent, config, spec, names, options.runner)
    if pooling:
        spec = pooling.applied_to(spec)
    sizes = [len(spec.layers), spec.vocab_size, spec.max_positions]
    sizes += [min(attention.head_dim, attention.num_kv_heads) for attention in spec.attentions]
    if min(sizes) < 1:
        raise EngineboxError(
            f"In {file}, the numbers of layers, heads, tokens and positions must be positive."
        )
    if any(attention.num_heads % attention.num_kv_heads for attention in spec.attentions):
        raise EngineboxError(f"In {file}, num_key_value_heads must divide num_attention_heads.")
    if any(attention.head_dim > MAX_HEAD_DIM for attention in spec.attentions):
        raise EngineboxError(f"In {file}, heads are larger than {MAX_HEAD_DIM}, which is the most supported.")
    return ModelConfig(
        spec, mistral_params.NAMES if is_mistral_layout(file) else names, config, quantization, pooling
    )


def generation_defaults(folder: Path, config: ModelConfig, tokenizer_eos: int | None) -> GenerationDefaults:
    if config.pooling:
        return GenerationDefaults([])
    file = folder / "generation_config.json"
    if not file.is_file():
        file = folder / "config.json"  # where older checkpoints keep these keys
    stored = read_json(file) if file.is_file() else {}
    for key, neutral in _UNSUPPORTED_DEFAULTS.items():
        if stored.get(key) not in (None, neutral, []):
            logger.warning("%s sets %s, which is not carried over to the bundle.", file.name, key)

    sampling = {key: stored[key] for key in _SAMPLING_KEYS if stored.get(key) is not None}
    if stored.get("do_sample") is False:
        sampling["temperature"] = 0.0
    try:
        SamplingParams(**sampling)
    except (RequestError, TypeError) as error:
        raise EngineboxError(f"In {file}, {error}") from None

    named = stored.get("eos_token_id")
    for section in (config.transformers_config, config.transformers_config.get_text_config()):
        if named is None:
            named = getattr(section, "eos_token_id", None)
    # Chat models are often published with only the base model's EOS in their config.
    candidates = [*(named if isinstance(named, list) else [named]), tokenizer_eos]
    eos_token_ids = {
        token for token in candidates if isinstance(token, int) and 0 <= token < config.spec.vocab_size
    }
    return GenerationDefaults(sorted(eos_token_ids), **sampling)
