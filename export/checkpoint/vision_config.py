"""Reads what a checkpoint says of its Pixtral vision tower, in either layout."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from tokenizers import Tokenizer

from ...runtime.bundle.manifest import IMAGE_TOKEN, Vision
from ...runtime.errors import EngineboxError
from ..model.families.common import activation, require
from ..model.names import WeightNames
from ..model.spec import Activation, Attention, DecoderSpec, Layer, Mlp, Rotary
from ..tensors import Tensors
from . import mistral_params
from .config import ModelConfig
from .files import PROCESSOR_FILES, TEKKEN_FILES, Checkpoint, config_file, matching, read_json

logger = logging.getLogger(__name__)

# CLIP's, which mistral-common has built in.
_MEAN = (0.48145466, 0.4578275, 0.40821073)
_STD = (0.26862954, 0.26130258, 0.27577711)
_CONFIG_ERRORS = (EngineboxError, ArithmeticError, AttributeError, KeyError, TypeError, ValueError)
_TOWER_EPSILON = 1e-5
_LAYOUT_TOKENS = (IMAGE_TOKEN, "[IMG_BREAK]", "[IMG_END]")
_FIXED_PREPROCESSING = {"do_resize": True, "do_rescale": True, "do_normalize": True, "resample": 3}

_TRANSFORMERS_NAMES = WeightNames(
    embedding="vision_tower.patch_conv",
    embedding_norm="vision_tower.ln_pre",
    final_norm="multi_modal_projector.norm",
    layer="vision_tower.transformer.layers.{}",
    attention_norm="attention_norm",
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    attention_output="attention.o_proj",
    mlp_norm="ffn_norm",
    mlp_input=("feed_forward.gate_proj", "feed_forward.up_proj"),
    mlp_output="feed_forward.down_proj",
    project_in="multi_modal_projector.linear_1",
    project_out="multi_modal_projector.linear_2",
)
_MISTRAL_NAMES = replace(
    mistral_params.NAMES,
    embedding="vision_encoder.patch_conv",
    embedding_norm="vision_encoder.ln_pre",
    final_norm="pre_mm_projector_norm",
    layer="vision_encoder.transformer.layers.{}",
    project_in="vision_language_adapter.w_in",
    project_out="vision_language_adapter.w_out",
)
_SIZE_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "patch_size")
_MISTRAL_KEYS = {
    *_SIZE_KEYS,
    *("rope_theta", "num_channels", "image_size", "max_image_size", "spatial_merge_size", "mm_projector_id"),
    *("adapter_bias", "add_pre_mm_projector_layer_norm"),
    *("image_token_id", "image_break_token_id", "image_end_token_id"),
}


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    tower: DecoderSpec
    """Its layers are a decoder's, but every patch sees every other."""
    names: WeightNames
    patch_size: int
    merge_size: int
    merger: str | None
    max_size: int
    image_token_id: int
    projector_norm_epsilon: float | None
    projector_activation: Activation
    projector_bias: bool


class VisionPart(NamedTuple):
    config: VisionConfig
    entry: Vision
    """For the manifest."""


def read_vision(
    checkpoint: Checkpoint, config: ModelConfig, tensors: Tensors, tokenizer_file: Path
) -> VisionPart | None:
    """None for a model that takes only text."""
    file = config_file(checkpoint.folder)
    section = read_json(file).get("vision_encoder") if file.name == "params.json" else None
    if not section and config.model_type != "mistral3":
        return None
    # Text-only fine-tunes often keep the config of the model that they came from.
    layout_ids = list(map(Tokenizer.from_file(str(tokenizer_file)).token_to_id, _LAYOUT_TOKENS))
    has_weights = _has_towers(config, tensors)
    if None in layout_ids or not has_weights:
        missing = "tokens" if has_weights else "weights"
        logger.warning("The checkpoint has no %s for images, so the bundle takes only text.", missing)
        return None
    try:
        vision = _from_params(section) if section else _from_config(config.transformers_config)
        return VisionPart(vision, _entry(vision, checkpoint, layout_ids, config.spec.hidden_size))
    except _CONFIG_ERRORS as error:
        reason = str(error) if isinstance(error, EngineboxError) else f"it is malformed ({error!r})."
        raise EngineboxError(
            f"The vision tower in {file} cannot be exported: {reason} Leave it out with --language-model-only."
        ) from None


def why_left_out(config: ModelConfig, tensors: Tensors, is_requested: bool) -> str | None:
    """For a bundle that takes no images. None if the checkpoint takes none either."""
    if not _has_towers(config, tensors):
        return None
    if config.model_type != "mistral3" and config.names is not mistral_params.NAMES:
        return f"enginebox does not run the vision tower of a {config.model_type}"
    if is_requested:
        return "it was exported with --language-model-only"
    return "its tokenizer has no tokens for images"


def _has_towers(config: ModelConfig, tensors: Tensors) -> bool:
    return any(re.fullmatch(config.names.vision, name) for name in tensors.stored_names())


def declared_vision(folder: Path, config: ModelConfig) -> VisionConfig | None:
    """The tower that the config describes, if export could take it. No weights are looked at."""
    file = config_file(folder)
    section = read_json(file).get("vision_encoder") if file.name == "params.json" else None
    if not section and config.model_type != "mistral3":
        return None
    try:
        return _from_params(section) if section else _from_config(config.transformers_config)
    except _CONFIG_ERRORS:
        return None


def _from_config(config: Any) -> VisionConfig:
    tower = config.vision_config
    require(tower, "model_type", "pixtral")
    require(tower, "num_channels", 3)
    require(config, "vision_feature_layer", -1, tower.num_hidden_layers)
    if tower.rope_parameters["rope_type"] not in ("axial", "default"):
        raise EngineboxError(f"rope_type {tower.rope_parameters['rope_type']} is not supported.")
    sizes = {key: int(getattr(tower, key)) for key in _SIZE_KEYS}
    return VisionConfig(
        tower=_tower(sizes, tower.rope_parameters["rope_theta"], activation(tower, "hidden_act")),
        names=_TRANSFORMERS_NAMES,
        patch_size=sizes["patch_size"],
        merge_size=config.spatial_merge_size,
        merger="multi_modal_projector.patch_merger.merging_layer",
        max_size=int(tower.image_size),
        image_token_id=config.image_token_index,
        projector_norm_epsilon=config.text_config.rms_norm_eps,
        projector_activation=activation(config, "projector_hidden_act"),
        projector_bias=config.multimodal_projector_bias,
    )


def _from_params(section: dict[str, Any]) -> VisionConfig:
    for key in section.keys() - _MISTRAL_KEYS:
        raise EngineboxError(f"{key} is not supported.")
    if section.get("mm_projector_id") not in (None, "", "patch_merge"):
        raise EngineboxError(f"mm_projector_id {section['mm_projector_id']} is not supported.")
    merges = section.get("mm_projector_id") == "patch_merge"
    sizes = {key: int(section[key]) for key in _SIZE_KEYS}
    return VisionConfig(
        tower=_tower(sizes, section.get("rope_theta", 1e4), "silu"),
        names=_MISTRAL_NAMES,
        patch_size=sizes["patch_size"],
        merge_size=int(section.get("spatial_merge_size", 1)) if merges else 1,
        merger="patch_merger.merging_layer" if merges else None,
        max_size=int(section.get("max_image_size") or section["image_size"]),
        image_token_id=section.get("image_token_id", 10),
        projector_norm_epsilon=_TOWER_EPSILON if section.get("add_pre_mm_projector_layer_norm") else None,
        projector_activation="gelu",
        projector_bias=section.get("adapter_bias", True),
    )


def _tower(sizes: dict[str, int], theta: float, mlp_activation: Activation) -> DecoderSpec:
    heads = sizes["num_attention_heads"]
    head_dim = sizes["hidden_size"] // heads
    if head_dim % 4:
        raise EngineboxError(f"its heads have {head_dim} elements, which is no multiple of 4.")
    frequencies = 1 / np.float32(theta) ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
    # A patch's line turns the first half of the pairs, and its column the second.
    rotary = Rotary((*frequencies[0::2].tolist(), *frequencies[1::2].tolist()))
    attention = Attention(
        num_heads=heads, num_kv_heads=heads, head_dim=head_dim, scale=head_dim**-0.5, rotary=rotary
    )
    mlp = Mlp(size=sizes["intermediate_size"], activation=mlp_activation, gated=True)
    return DecoderSpec(
        vocab_size=0,
        hidden_size=sizes["hidden_size"],
        max_positions=0,
        layers=(Layer(attention, mlp),) * sizes["num_hidden_layers"],
        norm="rms",
        norm_epsilon=_TOWER_EPSILON,
        tied_head=False,
    )


def _entry(vision: VisionConfig, checkpoint: Checkpoint, layout_ids: list[int], hidden_size: int) -> Vision:
    image_id, break_id, end_id = layout_ids
    if image_id != vision.image_token_id:
        raise EngineboxError(
            f"it has {IMAGE_TOKEN} as id {vision.image_token_id}, and the tokenizer as {image_id}."
        )
    processor = _processor_settings(checkpoint.folder)
    entry = Vision(
        patch_size=vision.patch_size,
        merge_size=vision.merge_size,
        max_size=_tekken_max_size(checkpoint)
        or processor.get("size", {}).get("longest_edge", vision.max_size),
        mean=processor.get("image_mean", _MEAN),
        std=processor.get("image_std", _STD),
        hidden_size=hidden_size,
        image_token_id=image_id,
        break_token_id=break_id,
        end_token_id=end_id,
    )
    return msgspec.convert(msgspec.to_builtins(entry), Vision)  # checks the types of what the files said


def _processor_settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for file in matching(folder, PROCESSOR_FILES):
        stored = read_json(file)
        settings |= stored.get("image_processor", stored)
        for key, value in _FIXED_PREPROCESSING.items():
            if settings.get(key, value) != value:
                raise EngineboxError(
                    f"{file.name} sets {key} to {settings[key]}, and only {value} is supported."
                )
    return settings


def _tekken_max_size(checkpoint: Checkpoint) -> int | None:
    """mistral-common goes by this alone."""
    for file in matching(checkpoint.tokenizer_folder, TEKKEN_FILES)[:1]:
        stored = read_json(file)
        return (stored.get("image") or stored.get("multimodal") or {}).get("max_image_size")
    return None
