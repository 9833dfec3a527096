"""Refuses an architecture that is not supported, and says what it would need. Only the config is looked at."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from ...runtime.errors import EngineboxError
from ..model.families import FAMILIES

Section = dict[str, Any]

_DECODER_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config")

# A mechanism shows in a config's keys, whatever the model is called. These are how such keys start.
_NEEDS_BY_KEY = {
    "latent attention": ("kv_lora_rank",),
    "sparse attention": ("index_topk",),
    "chunked attention": ("attention_chunk_size",),
    "Mamba layers": ("mamba_", "ssm_", "time_step_rank"),
    "its own kind of linear attention": ("linear_attn_config", "attn_type_list"),
    "short convolution layers": ("conv_L_cache",),
    "an encoder with cross-attention": ("is_encoder_decoder",),
    "its vision tower": ("vision_config", "visual", "vit_config"),
    "its audio tower": ("audio_config",),
}
_NEEDS_BY_TYPE = {
    "its own kind of linear attention": ("minimax", "recurrent_gemma", "rwkv", "xlstm"),
    "compressed attention": ("deepseek_v4",),
    "AltUp and LAuReL layers": ("gemma3n", "gemma3n_text"),
    "one norm across all heads of the queries and keys": ("minimax_m2", "olmo2", "olmo3", "olmoe"),
    "norms only after its sublayers": ("exaone4", "olmo2", "olmo3"),
    "attention and an MLP behind one shared norm": ("cohere", "cohere2", "falcon", "gptj", "phi"),
    "the xIELU activation": ("apertus",),
    "the squared ReLU activation": ("arcee", "nemotron"),
    "SparseMixer routing": ("phimoe",),
    "decoding by diffusion": ("diffusion_gemma",),
    "another model to draft for": ("gemma4_assistant", "gemma4_unified_assistant"),
}


def check_architecture(stored: Section, file: Path) -> None:
    """A wrapper that is supported may still hold a decoder that is not."""
    sections = list(_sections(stored))
    outer, inner = stored.get("model_type"), sections[-1].get("model_type")
    if not isinstance(outer, str):
        problem = "has no model_type, which names the architecture."
    elif outer not in FAMILIES:
        around = f" around a {inner!r}" if inner not in (None, outer) else ""
        problem = f"has model_type {outer!r}{around}, which is not supported. {_reason(sections)}"
    elif isinstance(inner, str) and inner not in FAMILIES:
        problem = f"has a decoder of model_type {inner!r}, which is not supported. {_reason(sections[1:])}"
    else:
        return
    supported = ", ".join(name for name in sorted(FAMILIES) if not name.endswith("_text"))
    raise EngineboxError(f"{file} {problem} Use a model of a supported type. These are: {supported}.")


def _reason(sections: list[Section]) -> str:
    needs = dict.fromkeys(need for section in sections for need in _needs(section))
    sentences = [f"It needs what enginebox lacks: {', '.join(needs)}."] if needs else []
    if str(sections[0].get("model_type")) not in CONFIG_MAPPING_NAMES:
        if sections[0].get("auto_map"):
            sentences.append("It is defined by remote code in the checkpoint, which is never run.")
        elif not needs:
            sentences.append(f"transformers {transformers.__version__} does not know it either.")
    return " ".join(sentences) or "enginebox has no family for it."


def _sections(stored: Section) -> Iterator[Section]:
    """The config, and then those of the decoders inside it."""
    yield stored
    for key in _DECODER_SECTIONS:
        if isinstance(stored.get(key), dict):
            yield from _sections(stored[key])


def _needs(section: Section) -> list[str]:
    keys = [key for key, value in section.items() if value]
    by_type = [need for need, types in _NEEDS_BY_TYPE.items() if section.get("model_type") in types]
    by_key = [need for need, starts in _NEEDS_BY_KEY.items() if any(key.startswith(starts) for key in keys)]
    return by_type + by_key
