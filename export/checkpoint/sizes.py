"""What follows from a model's spec alone: its geometry, its type in a bundle and the size of its weights."""

from __future__ import annotations

import logging
from collections import Counter

from ...runtime.bundle.manifest import Geometry
from ..model.spec import DecoderSpec
from ..options import ExportOptions
from ..quantization.config import packed_format
from ..quantization.rounding import Quantizer
from .config import ModelConfig
from .vision_config import VisionConfig

logger = logging.getLogger(__name__)

_FOUR_BIT_BYTES = 0.58  # with its share of a group's scale and zero
_GROUPED_INT8_BYTES = 1.03


def geometry_of(spec: DecoderSpec) -> Geometry:
    attention = spec.attentions[0]
    rotary = attention.rotary
    return Geometry(
        num_layers=len(spec.layers),
        num_heads=attention.num_heads,
        num_kv_heads=attention.num_kv_heads,
        head_dim=attention.head_dim,
        vocab_size=spec.vocab_size,
        max_positions=spec.max_positions,
        short_length=rotary.short_length if rotary else None,
        hidden_size=spec.hidden_size,
        mlp_size=max(layer.feed_forward.active_size for layer in spec.layers),
        cache=tuple(layer.mixer.cache_spec() for layer in spec.layers),
        cache_groups=True,
    )


def bundle_dtype(stored: str, spec: DecoderSpec, options: ExportOptions) -> str:
    """The type that --dtype comes to, for a checkpoint whose weights are `stored`."""
    may_overflow = spec.overflows_float16 and options.target != "cpu"  # the CPU computes in float32
    if options.dtype == "float16" and may_overflow:
        logger.warning(
            "This model's activations can overflow float16, which ruins replies. Use --dtype bfloat16."
        )
    if options.dtype != "auto":
        return options.dtype
    if may_overflow:
        return "bfloat16"
    return "float16" if options.target != "cpu" and stored == "float32" else stored


def weight_bytes(config: ModelConfig, dtype: str, options: ExportOptions) -> int:
    """Forecasts the size of the decoder's weights. Norms and biases, about a thousandth of it, are left out."""
    spec = config.spec
    layers = sum(
        count * _layer_width(config, dtype, options, inputs)
        for inputs, count in _weights_by_row_length(spec).items()
    )
    if spec.rank.index:
        return int(layers)
    table_width = _GROUPED_INT8_BYTES if options.quantize and options.target == "cpu" else _width(dtype)
    tables = spec.vocab_size * (spec.embedding_size or spec.hidden_size) * (1 if spec.tied_head else 2)
    if spec.learned_positions:
        tables += spec.max_positions * spec.hidden_size
    if own := spec.layer_embeddings:
        width = len(spec.layers) * own.size
        tables += own.vocab_size * width
        layers += spec.hidden_size * width * _width(dtype)  # their projection, which --quantize leaves alone
    return int(layers + tables * table_width)


def vision_bytes(vision: VisionConfig, spec: DecoderSpec, dtype: str) -> int:
    tower = vision.tower
    layers = sum(_weights_by_row_length(tower).values())
    patches = 3 * vision.patch_size**2 * tower.hidden_size
    merger = (vision.merge_size * tower.hidden_size) ** 2 if vision.merger else 0
    projector = (tower.hidden_size + spec.hidden_size) * spec.hidden_size
    return (layers + patches + merger + projector) * _width(dtype)


def _width(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def _weights_by_row_length(spec: DecoderSpec) -> Counter[int]:
    """Counts the layers' weights by the length of their rows, which decides how many share a scale."""
    counts: Counter[int] = Counter()
    for layer in spec.layers:
        for sublayer in (layer.mixer, layer.feed_forward):
            for outputs, inputs in sublayer.matrix_shapes(spec.hidden_size):
                counts[inputs] += outputs * inputs
        if own := spec.layer_embeddings:
            for inputs in (spec.hidden_size, own.size):  # its gate and its output
                counts[inputs] += spec.hidden_size * own.size
    return counts


def _layer_width(config: ModelConfig, dtype: str, options: ExportOptions, inputs: int) -> float:
    """The bytes of one weight, in a matrix whose rows are `inputs` long."""
    if quantizer := Quantizer.for_options(options, dtype):
        code = quantizer.code
        group_size = quantizer.int4_group_size if code == "int4" else inputs
    elif config.quantization:
        packing = packed_format(config.quantization)
        code, group_size = packing.code, min([inputs, *packing.group_sizes])
    else:
        return _width(dtype)
    is_nibbles = code in ("int4", "fp4")
    if options.target != "cpu":
        # A group has a word for its scale and zero, or in NVFP4 a byte. TensorRT's own INT4 takes two bytes.
        return (0.5 if is_nibbles else 1) + (1 if code == "fp4" else 4) / group_size
    if is_nibbles:
        return _FOUR_BIT_BYTES
    return _GROUPED_INT8_BYTES if quantizer else 1
