"""What every stored format tells of itself, and the checks that their configs share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ...runtime.errors import EngineboxError
from ..model.matrix import Scaling
from ..tensors import Array
from .stored_layer import StoredLayer

Config = Mapping[str, Any]


@dataclass(frozen=True)
class PackedFormat(ABC):
    """The little of a quantization_config that the tensors do not tell, and how to read a layer."""

    method: ClassVar[str]
    """Its quant_method."""
    marks: ClassVar[tuple[str, ...]]
    """A layer is quantised if it has one of these tensors."""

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


def one_of(config: Config, key: str, default: object, *supported: object) -> Any:
    value = config.get(key)
    value = default if value is None else value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise EngineboxError(
            f"The quantization_config sets {key} to {value!r}. Supported: {', '.join(map(str, supported))}. "
            "Use such a checkpoint, or an unquantised one with --quantize."
        )
    return value


def positive_sizes(*values: int | None) -> frozenset[int]:
    return frozenset(value for value in values if value and value > 0)
