"""A family is a pure function from a transformers config to a spec and the names of its weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import alibi, bert, gemma, gemma4, gpt, granite, llama, mixtures, qwen3_next
from .common import Model

FAMILIES: dict[str, Callable[[Any], Model]] = {
    "bert": bert.bert,
    "bloom": alibi.bloom,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma3_text": gemma.gemma3_text,
    "gemma4": gemma4.gemma4,
    "gemma4_text": gemma4.gemma4_text,
    "gemma4_unified": gemma4.gemma4_unified,
    "gemma4_unified_text": gemma4.gemma4_text,
    "glm4_moe": mixtures.glm4_moe,
    "gpt2": gpt.gpt2,
    "gpt_neox": gpt.gpt_neox,
    "gpt_oss": mixtures.gpt_oss,
    "granite": granite.granite,
    "granitemoe": mixtures.granitemoe,
    "granitemoehybrid": granite.granitemoehybrid,
    "llama": llama.llama,
    "ministral": llama.mistral,
    "ministral3": llama.ministral3,
    "mistral": llama.mistral,
    "mistral3": llama.mistral3,
    "mixtral": mixtures.mixtral,
    "mpt": alibi.mpt,
    "opt": gpt.opt,
    "phi3": llama.phi3,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "qwen3_5": qwen3_next.qwen3_5,
    "qwen3_5_moe": qwen3_next.qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_next.qwen3_5_moe_text,
    "qwen3_5_text": qwen3_next.qwen3_5_text,
    "qwen3_moe": mixtures.qwen3_moe,
    "qwen3_next": qwen3_next.qwen3_next,
    "roberta": bert.roberta,
    "smollm3": llama.smollm3,
    "xlm-roberta": bert.roberta,
}

# For families whose published config.json is not in the form that transformers' own class takes.
RESPELLINGS: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "mistral": llama.respell_mistral,
    "mpt": alibi.respell_mpt,
}
