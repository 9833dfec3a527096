"""NVIDIA's ModelOpt: FP8, NVFP4, the MX formats and INT8, which one model may mix."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...runtime.errors import EngineboxError
from ...runtime.util.tensor_names import plain_name
from ..model.matrix import FP4_GROUP_SIZE, MX_GROUP_SIZE, Scaling
from ..tensors import Array
from .packed_format import Config, PackedFormat, keys_outside
from .stored_layer import StoredLayer

_MIXED = "MIXED_PRECISION"
_FP8_BLOCK = 128
_LAYER_KEYS = frozenset({"quant_algo", "group_size"})
_KV_CACHE_KEYS = ("kv_cache_quant_algo", "kv_cache_scheme")


class _Algorithm(NamedTuple):
    code: str
    group_size: int | None = None
    inputs: str | None = None
    """How it quantises activations. Those that are no activation scheme of ours stay wide."""


# Those that are left out scale a layer's inputs beforehand, as AWQ and SmoothQuant do, or pack their codes otherwise.
_ALGORITHMS = {
    "FP8": _Algorithm("fp8", inputs="fp8-static"),
    "FP8_PER_CHANNEL_PER_TOKEN": _Algorithm("fp8", inputs="fp8-dynamic"),
    "FP8_PB_WO": _Algorithm("fp8", _FP8_BLOCK),
    "MXFP8": _Algorithm("fp8", MX_GROUP_SIZE, "mxfp8"),
    "NVFP4": _Algorithm("fp4", FP4_GROUP_SIZE, "nvfp4"),
    "W4A16_NVFP4": _Algorithm("fp4", FP4_GROUP_SIZE),
    "MXFP4": _Algorithm("fp4", MX_GROUP_SIZE, "mxfp4"),
    "W4A16_MXFP4": _Algorithm("fp4", MX_GROUP_SIZE),
    "W4A8_MXFP4_FP8": _Algorithm("fp4", MX_GROUP_SIZE, "fp8"),
    "W8A16": _Algorithm("int8"),
}


@dataclass(frozen=True)
class ModelOpt(PackedFormat):
    method = "modelopt"
    marks = ("weight_scale", "weight_scale_inv")
    known_keys = frozenset(
        {
            *("quant_method", "quant_library", "producer", "quant_algo", "group_size", "quantized_layers"),
            *("config_groups", "ignore", "exclude_modules", "packed_modules_mapping", *_KV_CACHE_KEYS),
            *("kv_cache_quantized_layers", "kv_cache_schema_version", "kv_cache_deployment_supported"),
        }
    )

    mixed_layers: Mapping[str, _Algorithm] = field(default_factory=dict)
    """With mixed precision, each layer's algorithm. A layer may hold input scales that it is not to use."""

    @classmethod
    def parse(cls, config: Config) -> ModelOpt:
        is_mixed = str(config.get("quant_algo")).upper() == _MIXED
        sections = config["quantized_layers"] if is_mixed else {"": config}
        algorithms = {name: _algorithm(section, name) for name, section in sections.items()}
        used = set(algorithms.values())
        group_sizes = frozenset(
            section.get("group_size") or algorithm.group_size
            for section, algorithm in zip(sections.values(), algorithms.values(), strict=True)
            if algorithm.group_size
        )
        schemes = frozenset(algorithm.inputs for algorithm in used if algorithm.inputs)
        return cls(
            bits=max(4 if algorithm.code == "fp4" else 8 for algorithm in used),
            group_sizes=group_sizes,
            block_heights=group_sizes,
            rounds_activations=bool(schemes),
            rounds_kv_cache=any(map(config.get, _KV_CACHE_KEYS)),
            is_float=any(algorithm.code != "int8" for algorithm in used),
            activation_schemes=schemes,
            mixed_layers={plain_name(name): each for name, each in algorithms.items() if is_mixed},
        )

    def read(self, layer: StoredLayer) -> tuple[Array, Scaling]:
        if layer.has("weight_scale_2"):
            codes = layer.fp4_codes("weight")
            global_scale = layer.one_scale("weight_scale_2")
            return codes, replace(layer.scaling("weight_scale"), global_scale=global_scale)
        if layer.holds_bytes("weight"):
            return layer.mxfp4("weight", "weight_scale")
        return layer.byte_codes(next(filter(layer.has, self.marks)))

    def storage_of(self, name: str) -> tuple[str, int | None] | None:
        if not self.mixed_layers:
            return super().storage_of(name)
        algorithm = self._algorithm_of(name)
        return (algorithm.code, algorithm.group_size) if algorithm else None

    def schemes_of(self, name: str) -> frozenset[str]:
        if not self.mixed_layers:
            return self.activation_schemes
        algorithm = self._algorithm_of(name)
        return frozenset([algorithm.inputs] if algorithm and algorithm.inputs else [])

    @classmethod
    def unknown_keys(cls, config: Config) -> list[str]:
        layers = (config.get("quantized_layers") or {}).values()
        in_layers = {key for layer in layers for key in keys_outside(layer, _LAYER_KEYS, "quantized_layers.")}
        return super().unknown_keys(config) + sorted(in_layers)

    def _algorithm_of(self, name: str) -> _Algorithm | None:
        """One entry may stand for all that a module holds, such as a layer's experts."""
        while name and name not in self.mixed_layers:
            name = name.rpartition(".")[0]
        return self.mixed_layers.get(name)


def is_modelopt(config: Config) -> bool:
    """Older versions name no quant_method, and some tools add the algorithm to it."""
    method = config.get("quant_method")
    if method is None:
        return "quant_algo" in flattened(config)
    return str(method).lower().startswith(ModelOpt.method)


def flattened(config: Config) -> dict[str, object]:
    """hf_quant_config.json has the settings under "quantization", and some config.json files copy that."""
    nested = config.get("quantization")
    if not isinstance(nested, dict):
        return dict(config)
    return {key: value for key, value in config.items() if key != "quantization"} | nested


def _algorithm(section: Config, layer: str) -> _Algorithm:
    name = str(section.get("quant_algo")).upper()
    if name not in _ALGORITHMS:
        where = f" for {layer}" if layer else ""
        raise EngineboxError(
            f"ModelOpt's quant_algo is {section.get('quant_algo')}{where}, and only {', '.join(_ALGORITHMS)} "
            "can be read. Use such a checkpoint, or an unquantised one with --quantize."
        )
    return _ALGORITHMS[name]
