"""Checks a checkpoint's quantization_config, and keeps the little that its tensors do not tell."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...runtime.errors import EngineboxError

Config = Mapping[str, Any]

IGNORED_TENSORS = r".*\.(weight_shape|(input|output|[qkv])_(scale|zero_point|global_scale))"
"""A shape that is known already, and scales for activations or a KV cache that stay in 16 bits."""

_COMPRESSED_FORMATS = (
    "pack-quantized",
    "nvfp4-pack-quantized",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "mixed-precision",
)


@dataclass(frozen=True)
class PackedFormat:
    method: str
    bits: int
    """The widest in use."""
    group_sizes: frozenset[int] = frozenset()
    block_heights: frozenset[int] = frozenset()
    zeros_are_one_less: bool = False
    rounds_activations: bool = False
    rounds_kv_cache: bool = False
    is_float: bool = False
    activation_schemes: frozenset[str] = frozenset()
    """Those among "nvfp4", "fp8-static" and "fp8-dynamic" that it uses."""

    @property
    def code(self) -> str:
        return f"{'fp' if self.is_float else 'int'}{self.bits}"


def packed_format(config: Config) -> PackedFormat:
    method = _one_of(config, "quant_method", None, *_METHODS)
    try:
        return _METHODS[method](config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise EngineboxError(
            f"The {method} quantization_config is malformed ({error!r}). Download it again."
        ) from None


def _one_of(config: Config, key: str, default: object, *supported: object) -> Any:
    value = config.get(key)
    value = default if value is None else value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise EngineboxError(
            f"The quantization_config sets {key} to {value!r}. Supported: {', '.join(map(str, supported))}. "
            "Use such a checkpoint, or an unquantised one with --quantize."
        )
    return value


def _sizes(*values: int | None) -> frozenset[int]:
    return frozenset(value for value in values if value and value > 0)


def _gptq(config: Config) -> PackedFormat:
    _one_of(config, "is_marlin_format", False, False)
    _one_of(config, "rotation", None, None)
    version = _one_of(
        config, "checkpoint_format" if "checkpoint_format" in config else "format", "gptq", "gptq", "gptq_v2"
    )
    overrides = (config.get("dynamic") or {}).values()
    group_sizes = _sizes(
        config.get("group_size", 128), *(override.get("group_size") for override in overrides)
    )
    return PackedFormat(
        "gptq", _one_of(config, "bits", None, 4, 8), group_sizes, zeros_are_one_less=version == "gptq"
    )


def _awq(config: Config) -> PackedFormat:
    for key in ("version", "format"):
        _one_of(config, key, "gemm", "gemm")
    _one_of(config, "zero_point", True, True)
    return PackedFormat("awq", _one_of(config, "bits", 4, 4), _sizes(config.get("group_size", 128)))


def _compressed_tensors(config: Config) -> PackedFormat:
    _one_of(config, "format", None, *_COMPRESSED_FORMATS)
    _one_of(config.get("sparsity_config") or {}, "format", "dense", "dense")
    if config.get("transform_config"):
        raise EngineboxError(
            "The quantization_config has a transform_config, which is not supported. Use another checkpoint."
        )
    groups = config["config_groups"].values()
    schemes = [group["weights"] for group in groups if group.get("weights")]
    for group in groups:
        _one_of(group, "format", config["format"], *_COMPRESSED_FORMATS)
    blocks = [scheme["block_structure"] for scheme in schemes if scheme.get("block_structure")]
    return PackedFormat(
        "compressed-tensors",
        bits=max(_one_of(scheme, "num_bits", None, 4, 8) for scheme in schemes),
        group_sizes=_sizes(
            *(scheme.get("group_size") for scheme in schemes), *(width for _, width in blocks)
        ),
        is_float=any(scheme.get("type") == "float" for scheme in schemes),
        block_heights=_sizes(*(height for height, _ in blocks)),
        rounds_activations=any(group.get("input_activations") for group in groups),
        rounds_kv_cache=bool(config.get("kv_cache_scheme")),
        activation_schemes=_activation_schemes([group for group in groups if group.get("weights")]),
    )


def _activation_schemes(groups: list[Config]) -> frozenset[str]:
    schemes = {_activation_scheme(group) for group in groups}
    # A layer's tensors do not show whether it has dynamic scales or none, so with both, none is the safe reading.
    if any(_is_float(group["weights"], 8) and not _activation_scheme(group) for group in groups):
        schemes.discard("fp8-dynamic")
    return frozenset(filter(None, schemes))


def _activation_scheme(group: Config) -> str | None:
    weights, inputs = group["weights"], group.get("input_activations") or {}
    if _is_float(weights, 4) and _is_float(inputs, 4) and inputs.get("group_size") == 16:
        return "nvfp4"
    if _is_float(weights, 8) and _is_float(inputs, 8) and inputs.get("strategy") in (None, "tensor", "token"):
        # One dynamic scale for a whole step would make a reply depend on its batch, so each token gets its own.
        return "fp8-dynamic" if inputs.get("dynamic") else "fp8-static"
    return None


def _is_float(scheme: Config, bits: int) -> bool:
    return scheme.get("type") == "float" and scheme.get("num_bits") == bits and scheme.get("symmetric", True)


def _fp8(config: Config) -> PackedFormat:
    height, width = config.get("weight_block_size") or (None, None)
    scheme = "fp8-dynamic" if config.get("activation_scheme", "dynamic") == "dynamic" else "fp8-static"
    return PackedFormat(
        "fp8",
        8,
        _sizes(width),
        _sizes(height),
        rounds_activations=True,
        rounds_kv_cache=bool(config.get("kv_cache_scheme")),
        is_float=True,
        activation_schemes=frozenset([scheme]),
    )


_METHODS: dict[str, Callable[[Config], PackedFormat]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
}
