"""compressed-tensors, as llm-compressor writes it: integers, FP8, NVFP4 and the MX formats, which one model may mix."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ...runtime.errors import EngineboxError
from ..model.matrix import Scaling
from ..tensors import Array
from .packed_format import Config, PackedFormat, keys_outside, one_of, positive_sizes
from .stored_layer import StoredLayer, bit_fields, integer_codes, signed

_COMPRESSED_FORMATS = (
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "mixed-precision",
)
_GROUP_KEYS = frozenset({"targets", "format", "weights", "input_activations", "output_activations"})
_SCHEME_KEYS = frozenset(
    {
        *(
            "num_bits",
            "type",
            "symmetric",
            "group_size",
            "strategy",
            "block_structure",
            "dynamic",
            "actorder",
        ),
        *("scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
    }
)


@dataclass(frozen=True)
class CompressedTensors(PackedFormat):
    method = "compressed-tensors"
    marks = ("weight_scale", "weight_scale_inv")
    known_keys = frozenset(
        {
            *(
                "quant_method",
                "format",
                "config_groups",
                "kv_cache_scheme",
                "sparsity_config",
                "transform_config",
            ),
            *("ignore", "quantization_status", "global_compression_ratio", "version"),
        }
    )

    @classmethod
    def parse(cls, config: Config) -> CompressedTensors:
        one_of(config, "format", None, *_COMPRESSED_FORMATS)
        one_of(config.get("sparsity_config") or {}, "format", "dense", "dense")
        if config.get("transform_config"):
            raise EngineboxError(
                "The quantization_config has a transform_config, which is not supported. Use another checkpoint."
            )
        groups = config["config_groups"].values()
        schemes = [group["weights"] for group in groups if group.get("weights")]
        if not schemes:
            raise EngineboxError(
                "The quantization_config quantises no weights, which is not supported. Use the unquantised "
                "checkpoint; --kv-cache-dtype chooses the cache's type."
            )
        for group in groups:
            one_of(group, "format", config["format"], *_COMPRESSED_FORMATS)
        blocks = [scheme["block_structure"] for scheme in schemes if scheme.get("block_structure")]
        return cls(
            bits=max(one_of(scheme, "num_bits", None, 4, 8) for scheme in schemes),
            group_sizes=positive_sizes(
                *(scheme.get("group_size") for scheme in schemes), *(width for _, width in blocks)
            ),
            is_float=any(scheme.get("type") == "float" for scheme in schemes),
            block_heights=positive_sizes(*(height for height, _ in blocks)),
            rounds_activations=any(
                group.get("input_activations") or group.get("output_activations") for group in groups
            ),
            rounds_kv_cache=bool(config.get("kv_cache_scheme")),
            activation_schemes=_activation_schemes([group for group in groups if group.get("weights")]),
        )

    def read(self, layer: StoredLayer) -> tuple[Array, Scaling]:
        if layer.has("weight_global_scale"):
            return _nvfp4(layer)
        if layer.has("weight_packed") and layer.holds_bytes("weight_packed"):
            return layer.mxfp4("weight_packed", "weight_scale")
        if layer.has("weight_packed"):
            return _packed_integers(layer)
        return layer.byte_codes(next(filter(layer.has, self.marks)))

    @classmethod
    def unknown_keys(cls, config: Config) -> list[str]:
        unknown = super().unknown_keys(config)
        for name, group in config["config_groups"].items():
            unknown += keys_outside(group, _GROUP_KEYS, f"{name}.")
            for part in ("weights", "input_activations"):
                unknown += keys_outside(group.get(part) or {}, _SCHEME_KEYS, f"{name}.{part}.")
        return unknown


def _packed_integers(layer: StoredLayer) -> tuple[Array, Scaling]:
    words = layer.words("weight_packed")
    bits = layer.bits("weight_packed", words)
    scaling = layer.scaling("weight_scale")
    if layer.has("weight_zero_point"):
        zeros = layer.read("weight_zero_point")
        if zeros.dtype == np.int32:  # packed down the rows
            zeros = signed(bit_fields(zeros.T, bits).T[: layer.outputs], bits)
        scaling = layer.with_zeros(scaling, zeros)
    return integer_codes(bit_fields(words, bits)[:, : layer.inputs], bits), scaling


def _nvfp4(layer: StoredLayer) -> tuple[Array, Scaling]:
    divisor = layer.one_scale("weight_global_scale")
    global_scale = 1 / divisor if divisor else np.inf  # which the reader refuses
    return layer.fp4_codes("weight_packed"), replace(layer.scaling("weight_scale"), global_scale=global_scale)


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
