"""Finds the setting, ours or vLLM's, that a flag or a YAML key names."""

from __future__ import annotations

from typing import NamedTuple

from .fields import SETTINGS, Setting


class Key(NamedTuple):
    setting: Setting
    path: tuple[str, ...] = ()
    """In a JSON object: `hf-overrides.text_config.rope_theta` has two names here."""
    is_negated: bool = False

    @property
    def is_vllms(self) -> bool:
        """Whether a rule in `vllm_flags.py` must judge its value."""
        return self.setting.name not in SETTINGS


def find_key(spelling: str) -> Key | None:
    """`spelling` is a short flag, or a long one without its two dashes."""
    stem, *path = spelling.split(".")
    name = stem.replace("-", "_")
    if name in SETTINGS:
        return _within(Key(SETTINGS[name]), path)

    from .vllm_flags import OTHER_SPELLINGS, VLLM_FLAGS  # a start with only our own names need not wait

    if usual := OTHER_SPELLINGS.get(stem.replace("_", "-")):
        return find_key(".".join([usual, *path]))
    if name in VLLM_FLAGS:
        return _within(Key(Setting(name, VLLM_FLAGS[name].kind)), path)
    opposite = find_key(spelling[3:]) if name.startswith("no_") else None
    if opposite and opposite.setting.kind is bool and not opposite.is_negated:
        return opposite._replace(is_negated=True)
    return None


def _within(key: Key, path: list[str]) -> Key | None:
    if path and not (key.setting.kind is dict and all(path)):
        return None
    return key._replace(path=tuple(path))


def known_names() -> list[str]:
    from .vllm_flags import VLLM_FLAGS

    return [*SETTINGS, *VLLM_FLAGS]
