"""Reads the config that PEFT saves with an adapter, and refuses by name whatever is more than plain LoRA."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, Dict, Mapping, Optional

import msgspec
from typing_extensions import Annotated

from ..errors import EngineboxError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MERGE = "Merge it into the model with PEFT's merge_and_unload, and serve the result."

_NOT_MERGEABLE = "Use a plain LoRA adapter."
_UNSUPPORTED = {
    "use_dora": f"DoRA is not supported. {MERGE}",
    "modules_to_save": f"an adapter cannot replace whole modules. {MERGE}",
    "bias": f"an adapter cannot change biases. {MERGE}",
    "lora_bias": f"an adapter cannot change biases. {MERGE}",
    "trainable_token_indices": f"an adapter cannot change embeddings. {MERGE}",
    "target_parameters": f"an adapter cannot change routed experts, or other bare parameters. {MERGE}",
    "use_bdlora": f"BD-LoRA is not supported. {MERGE}",
    "kasa_config": f"KaSA is not supported. {MERGE}",
    "layer_replication": f"an adapter cannot add layers. {MERGE}",
    "alora_invocation_tokens": f"activated LoRA (aLoRA) is not supported. {_NOT_MERGEABLE}",
    "use_qalora": f"QA-LoRA is not supported. {_NOT_MERGEABLE}",
    "arrow_config": f"Arrow routing is not supported. {_NOT_MERGEABLE}",
}
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")

_Rank = Annotated[int, msgspec.Meta(ge=1)]


class PeftConfig(msgspec.Struct):
    """Which modules and layers are adapted is not read from here, since the tensors tell."""

    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: Optional[bool] = None
    rank_pattern: Optional[Dict[str, _Rank]] = None
    alpha_pattern: Optional[Dict[str, float]] = None

    @property
    def highest_rank(self) -> int:
        return max([self.r, *(self.rank_pattern or {}).values()])

    def rank_of(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale_of(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.lora_alpha), self.rank_of(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def weights_file(folder: Path) -> Path:
    for name in ADAPTER_WEIGHTS:
        if (folder / name).is_file():
            return folder / name
    raise EngineboxError(f"{folder} has no {' or '.join(ADAPTER_WEIGHTS)}. Download or save it again.")


def read_config(folder: Path) -> PeftConfig:
    file = folder / ADAPTER_CONFIG
    try:
        keys = msgspec.json.decode(file.read_text(encoding="utf-8-sig"), type=Dict[str, Any])
        _refuse_other_methods(keys)
        return msgspec.convert(keys, PeftConfig)
    except FileNotFoundError:
        raise EngineboxError(
            f"{folder} has no {ADAPTER_CONFIG}. Name the folder that PEFT's save_pretrained wrote."
        ) from None
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise EngineboxError(f"Cannot read {file}: {error}. It must be JSON in UTF-8.") from None


def _refuse_other_methods(keys: Mapping[str, Any]) -> None:
    def refusal(key: str, reason: str) -> EngineboxError:
        value = msgspec.json.encode(keys.get(key)).decode()
        return EngineboxError(f"Its {ADAPTER_CONFIG} has {key}: {value}, but {reason}")

    if keys.get("peft_type") != "LORA":
        raise refusal("peft_type", f"only LORA is supported. {MERGE}")
    for key, reason in _UNSUPPORTED.items():
        if keys.get(key) and keys[key] != "none":
            raise refusal(key, reason)
    if str(keys.get("init_lora_weights")).lower().startswith(_INITS_THAT_CHANGE_THE_BASE):
        raise refusal(
            "init_lora_weights",
            "that changes the model's own weights too. Save it as plain LoRA, with PEFT's "
            "path_initial_model_for_weight_conversion, or merge it into the model.",
        )


def _by_pattern(patterns: Mapping[str, Any] | None, module: str, default: Any) -> Any:
    """As in PEFT, a pattern is a regular expression for the last dotted parts of a name, and the first match counts."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return value
        except re.error as error:
            raise EngineboxError(
                f"Its {ADAPTER_CONFIG} has the invalid pattern {pattern}: {error}."
            ) from None
    return default
