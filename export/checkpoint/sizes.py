"""What follows from a model's spec alone: its geometry, its type in a bundle and the size of its weights."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace

from ...runtime.bundle.manifest import SHARED_CACHE, CacheSpec, Geometry, LoraRoom
from ..model.matrix import FP4_GROUP_SIZE
from ..model.names import WeightNames
from ..model.spec import DecoderSpec, Experts, MatrixShape
from ..options import ExportOptions
from ..quantization.config import packed_format
from ..quantization.exclusions import Exclusions
from ..quantization.rounding import Quantizer
from .config import ModelConfig
from .vision_config import VisionConfig

logger = logging.getLogger(__name__)

_FOUR_BIT_BYTES = 0.58  # with its share of a group's scale and zero
_GROUPED_INT8_BYTES = 1.03
_TWELVE_BIT_BYTES = 1.52


def geometry_of(spec: DecoderSpec) -> Geometry:
    attention = spec.attentions[0]
    rotary = attention.rotary
    mixtures = [layer.feed_forward for layer in spec.layers if isinstance(layer.feed_forward, Experts)]
    cache = [layer.mixer.cache_spec() for layer in spec.layers]
    if spec.is_encoder:
        cache[1:] = [CacheSpec(SHARED_CACHE, source=0)] * (len(cache) - 1)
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
        cache=tuple(cache),
        cache_groups=True,
        num_experts=mixtures[0].count if mixtures else 0,
        experts_per_token=mixtures[0].routing.top_k if mixtures else 0,
        whole_inputs=spec.whole_inputs,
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
    # On the CPU, float16 doubles the speed and moves an embedding very little: docs/retrieval.md has the figures.
    prefers_16_bits = options.target != "cpu" or not spec.has_lm_head
    return "float16" if prefers_16_bits and stored == "float32" else stored


def weight_bytes(config: ModelConfig, dtype: str, options: ExportOptions) -> int:
    """Forecasts the size of the decoder's weights. Norms and biases, about a thousandth of it, are left out."""
    spec = config.spec
    widths = _LayerWidths(config, dtype, options)
    layers = sum(_count(shape) * widths.of(shape) for shape in _layer_matrices(spec, config.names))
    plain_width = _plain_width(dtype, options)
    table_width = _GROUPED_INT8_BYTES if options.quantize and options.target == "cpu" else plain_width
    tables = _head_rows(spec, options) * spec.state_size
    if spec.rank.index:
        return int(layers + tables * table_width)
    tables += spec.vocab_size * spec.state_size
    if spec.learned_positions:
        tables += spec.max_positions * spec.hidden_size
    if own := spec.layer_embeddings:
        width = len(spec.layers) * own.size
        tables += own.vocab_size * width
        layers += spec.hidden_size * width * plain_width  # their projection, which --quantize leaves alone
    return int(layers + tables * table_width)


def _head_rows(spec: DecoderSpec, options: ExportOptions) -> int:
    """Of the LM head that this rank stores apart from the embedding."""
    if not spec.has_lm_head:
        return 0
    if spec.rank.count > 1 and options.target == "cpu":
        return spec.rank.width(spec.vocab_size, "vocabulary").size
    return 0 if spec.rank.index or spec.tied_head else spec.vocab_size


def expert_bytes(config: ModelConfig, dtype: str, options: ExportOptions) -> int:
    """The part of `weight_bytes` that is routed experts, which TensorRT's engine does not hold."""
    layers = tuple(
        replace(layer, feed_forward=replace(layer.feed_forward, count=0))
        if isinstance(layer.feed_forward, Experts)
        else layer
        for layer in config.spec.layers
    )
    without = replace(config, spec=replace(config.spec, layers=layers))
    return weight_bytes(config, dtype, options) - weight_bytes(without, dtype, options)


def lora_room(spec: DecoderSpec, names: WeightNames, options: ExportOptions) -> LoraRoom | None:
    if (room := options.lora) is None:
        return None
    size = 0
    # Each of the modules that one product joins brings a rank of its own.
    net = names.delta_net
    joined = names.qkv, names.mlp_input, names.experts.shared_input, net.inputs, net.gates
    for shape in _layer_matrices(spec, names):
        if shape.copies == 1:
            modules = next((len(group) for group in joined if shape.module.endswith(group[0])), 1)
            size += modules * room.max_rank * (shape.outputs + shape.inputs)
    return LoraRoom(room.max_loras, room.max_rank, size)


def vision_bytes(vision: VisionConfig, spec: DecoderSpec, dtype: str, options: ExportOptions) -> int:
    tower = vision.tower
    layers = sum(map(_count, _layer_matrices(tower, vision.names)))
    patches = 3 * vision.patch_size**2 * tower.hidden_size
    merger = (vision.merge_size * tower.hidden_size) ** 2 if vision.merger else 0
    projector = (tower.hidden_size + spec.hidden_size) * spec.hidden_size
    return int((layers + patches + merger + projector) * _plain_width(dtype, options))


def _plain_width(dtype: str, options: ExportOptions) -> float:
    """The bytes of a weight that is not quantised. The CPU packs bfloat16 in 12 bits."""
    if dtype == "bfloat16" and options.target == "cpu":
        return _TWELVE_BIT_BYTES
    return 4 if dtype == "float32" else 2


def _count(shape: MatrixShape) -> int:
    return shape.copies * shape.outputs * shape.inputs


def _layer_matrices(spec: DecoderSpec, names: WeightNames) -> Iterator[MatrixShape]:
    """Those of all the layers, each under its whole name."""
    hidden = spec.hidden_size
    for index, layer in enumerate(spec.layers):
        shapes = layer.mixer.matrix_shapes(hidden, names) + layer.feed_forward.matrix_shapes(hidden, names)
        if own := spec.layer_embeddings:
            shapes.append(MatrixShape(names.layer_embeddings.gate, own.size, hidden))
            shapes.append(MatrixShape(names.layer_embeddings.output, hidden, own.size))
        for shape in shapes:
            yield shape._replace(module=f"{names.layer.format(index)}.{shape.module}")


class _LayerWidths:
    """The bytes of one weight in each of the layers' matrices, with its share of the scales."""

    def __init__(self, config: ModelConfig, dtype: str, options: ExportOptions) -> None:
        self._plain_width = _plain_width(dtype, options)
        self._is_cpu = options.target == "cpu"
        self._unrounded = config.names.unrounded
        self._quantizer = Quantizer.for_options(options, dtype)
        self._packing = packed_format(config.quantization) if config.quantization else None
        self._exclusions = Exclusions(config.quantization or {})

    def of(self, shape: MatrixShape) -> float:
        storage = self._storage_of(shape.module)
        if storage is None:
            return self._plain_width
        code, group_size = storage
        group_size = min(group_size or shape.inputs, shape.inputs)
        if code == "fp4":
            # The CPU's scales are float16. The GPU's are FP8, and MXFP4 is given NVFP4's groups.
            return 0.5 + (2 / group_size if self._is_cpu else 1 / FP4_GROUP_SIZE)
        if not self._is_cpu:
            # A group has a word for its scale and zero. TensorRT's own INT4 takes two bytes.
            return (0.5 if code == "int4" else 1) + 4 / group_size
        if code == "int4":
            return _FOUR_BIT_BYTES
        return _GROUPED_INT8_BYTES if self._quantizer else 1

    def _storage_of(self, module: str) -> tuple[str, int | None] | None:
        if module.endswith(self._unrounded) or module in self._exclusions:
            return None
        if self._quantizer:
            return self._quantizer.code, self._quantizer.group_size
        return self._packing.storage_of(module) if self._packing else None
