"""Applies --hf-overrides to a checkpoint's config, as it is stored."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...runtime.errors import EngineboxError

Section = Mapping[str, Any]

# The old and the new name of one thing. transformers prefers the first, if a config has both.
_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
# These stand beside the section or inside it, and belong to the model whatever its scaling is.
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor")
_ROPE_KEYS = _ROPE_SECTIONS + _ROPE_BASICS
_KEYS_OF_ANY_MODEL = (*_ROPE_KEYS, "is_causal", "quantization_config", "torch_dtype")


def with_overrides(stored: Section, overrides: Section) -> dict[str, Any]:
    """Objects are merged. A key that only the text_config has goes there."""
    config = dict(stored)
    for key, value in overrides.items():
        text = config.get("text_config")
        if isinstance(text, dict) and key not in config and (key in text or key in _ROPE_KEYS):
            config["text_config"] = with_overrides(text, {key: value})
        elif key in _ROPE_SECTIONS:
            earlier = [config.pop(name, None) for name in _ROPE_SECTIONS]
            # Under its old name if it had that, because Gemma 3 reads the two differently.
            name = "rope_parameters" if earlier[1] and not earlier[0] else "rope_scaling"
            config[name] = _rope(earlier[0] or earlier[1] or {}, value, key) or None
        elif isinstance(value, dict) and isinstance(config.get(key), dict):
            config[key] = with_overrides(config[key], value)
        else:
            config[key] = value
            for name in _ROPE_SECTIONS:
                if key in _ROPE_BASICS and config.get(name):
                    config[name] = _rope(config[name], {key: value}, key)
    return config


def _rope(stored: Section, asked: Any, key: str) -> dict[str, Any]:
    asked = {"rope_type": "default"} if asked is None else asked
    if not isinstance(asked, dict):
        raise EngineboxError(f"--hf-overrides must give {key} as a JSON object.")
    if kinds := [name for name, value in stored.items() if isinstance(value, dict)]:
        if not asked.keys() <= set(kinds):
            raise EngineboxError(
                f"This model has rope_parameters for each kind of layer, so --hf-overrides must put {key}'s "
                f"values under {' or '.join(kinds)} there."
            )
        return {**stored, **{kind: _rope(stored[kind], value, key) for kind, value in asked.items()}}
    is_same_scaling = _scaling(asked) in (None, _scaling(stored))
    kept = {name: value for name, value in stored.items() if is_same_scaling or name in _ROPE_BASICS}
    return {**kept, **asked}


def _scaling(rope: Section) -> str | None:
    return rope.get("rope_type") or rope.get("type")


def check_overridden_keys(stored: Section, overrides: Section, config: Any) -> None:
    """Refuses a key that nothing would read. `stored` is without the overrides, and `config` is transformers'."""
    text = stored.get("text_config") or {}
    for key, value in overrides.items():
        is_known = key in stored or key in text or key in _KEYS_OF_ANY_MODEL or key in config.attribute_map
        if not (is_known or hasattr(type(config), key)):
            raise EngineboxError(
                f"--hf-overrides sets {key}, which is no key of a {config.model_type} config. Check its spelling."
            )
        if key in config.sub_configs and isinstance(value, dict):
            check_overridden_keys(stored.get(key) or {}, value, getattr(config, key))
