"""What follows from a model's spec alone: its geometry, its type in a bundle and the size of its weights."""

from __future__ import annotations

from ..runtime.manifest import Geometry
from .config import ModelConfig
from .options import ExportOptions
from .packed_config import packed_format
from .spec import DecoderSpec

_FOUR_BIT_BYTES = 0.58  # with its share of a group's scale and zero
_GROUPED_INT8_BYTES = 1.03


def geometry_of(spec: DecoderSpec) -> Geometry:
    rotary = spec.layers[0].rotary
    return Geometry(
        num_layers=len(spec.layers),
        num_heads=spec.num_heads,
        num_kv_heads=spec.num_kv_heads,
        head_dim=spec.head_dim,
        vocab_size=spec.vocab_size,
        max_positions=spec.max_positions,
        short_length=rotary.short_length if rotary else None,
    )


def bundle_dtype(stored: str, spec: DecoderSpec, options: ExportOptions) -> str:
    if options.dtype != "auto":
        return options.dtype
    if options.target == "cpu" or stored != "float32":
        return stored
    return "bfloat16" if spec.overflows_float16 else "float16"


def weight_bytes(config: ModelConfig, dtype: str, options: ExportOptions) -> int:
    """Matrices only: norms and biases are a thousandth of them."""
    spec = config.spec
    width = 4 if dtype == "float32" else 2
    packed_bits = packed_format(config.quantization).bits if config.quantization else None
    bits = 4 if options.quantize == "int4" else 8 if options.quantize else packed_bits
    quantizes_for_cpu = options.quantize and options.target == "cpu"
    layer_width = {None: width, 8: _GROUPED_INT8_BYTES if quantizes_for_cpu else 1, 4: _FOUR_BIT_BYTES}[bits]
    table_width = _GROUPED_INT8_BYTES if quantizes_for_cpu else width
    per_layer = sum(spec.qkv_sizes) + spec.qkv_sizes[0] + spec.mlp_size * (3 if spec.gated else 2)
    layers = len(spec.layers) * per_layer * spec.hidden_size
    tables = spec.vocab_size * (spec.embedding_size or spec.hidden_size) * (1 if spec.tied_head else 2)
    if spec.learned_positions:
        tables += spec.max_positions * spec.hidden_size
    return int(layers * layer_width + tables * table_width)
