"""What every stored format tells of itself, and the checks that their configs share."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ...runtime.errors import EngineboxError
from ..model.matrix import Scaling
from ..tensors import Array
from .stored_layer import StoredLayer

Config = Mapping[str, Any]

# GPTQModel writes these whatever the method.
GPTQMODEL_KEYS = frozenset(
    {
        *("quant_method", "method", "format", "checkpoint_format", "bits", "group_size", "desc_act", "sym"),
        *("lm_head", "dynamic", "pack_dtype", "rotation", "meta"),
    }
)


@dataclass(frozen=True)
class PackedFormat(ABC):
    """The little of a quantization_config that the tensors do not tell, and how to read a layer."""

    method: ClassVar[str]
    """Its quant_method."""
    marks: ClassVar[tuple[str, ...]]
    """A layer is quantised if it has one of these tensors."""
    known_keys: ClassVar[frozenset[str]]
    """Those that `parse` reads, and those that cannot change the weights: what the tensors show anyway, and
    how the checkpoint was calibrated."""

    bits: int
    """The widest in use."""
    group_sizes: frozenset[int] = frozenset()
    block_heights: frozenset[int] = frozenset()
    rounds_activations: bool = False
    rounds_kv_cache: bool = False
    is_float: bool = False
    activation_schemes: frozenset[str] = frozenset()
    """Those among "nvfp4", "fp8-static" and "fp8-dynamic" that it uses."""

    @property
    def code(self) -> str:
        return f"{'fp' if self.is_float else 'int'}{self.bits}"

    @classmethod
    @abstractmethod
    def parse(cls, config: Config) -> PackedFormat:
        """Refuses what `read` would get wrong."""

    @abstractmethod
    def read(self, layer: StoredLayer) -> tuple[Array, Scaling]:
        """The layer's codes, as [outputs, inputs], and what turns them into weights."""

    def storage_of(self, name: str) -> tuple[str, int | None] | None:
        """For forecasts: a module's likely code and group size, or None if the format leaves it unquantised."""
        return self.code, min(self.group_sizes, default=None)

    def schemes_of(self, name: str) -> frozenset[str]:
        """The activation schemes that the layer `name` may use."""
        return self.activation_schemes

    @classmethod
    def unknown_keys(cls, config: Config) -> list[str]:
        return keys_outside(config, cls.known_keys)


def one_of(config: Config, key: str, default: object, *supported: object) -> Any:
    value = config.get(key)
    value = default if value is None else value.lower() if isinstance(value, str) else value
    if value not in supported:
        allowed = ", ".join(json.dumps(each) for each in supported)
        raise EngineboxError(
            f"The quantization_config sets {key} to {json.dumps(value)}, and only {allowed} can be read. "
            "Use such a checkpoint, or an unquantised one with --quantize."
        )
    return value


def positive_sizes(*values: int | None) -> frozenset[int]:
    return frozenset(value for value in values if value and value > 0)


def with_overrides(config: Config) -> list[Config]:
    """The config, and then what GPTQModel's `dynamic` changes for some layers."""
    return [config, *(config.get("dynamic") or {}).values()]


def group_sizes_of(config: Config) -> frozenset[int]:
    sections = with_overrides({"group_size": 128, **config})
    return positive_sizes(*(section.get("group_size") for section in sections))


def keys_outside(section: Config, known: frozenset[str], prefix: str = "") -> list[str]:
    """A key that is null, false or empty asks for nothing."""
    return [prefix + key for key, value in section.items() if key not in known and value]
