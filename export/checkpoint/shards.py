"""Each rank's spec, for a checkpoint and the options that it is exported with."""

from __future__ import annotations

import math

from ...runtime.errors import EngineboxError
from ..model.ranks import IndivisibleError, Rank
from ..model.sharding import possible_sizes, shard
from ..model.spec import DecoderSpec
from ..options import ExportOptions
from ..quantization.config import packed_format
from ..quantization.rounding import Quantizer
from .config import ModelConfig


def rank_specs(config: ModelConfig, options: ExportOptions) -> list[DecoderSpec]:
    """Refuses a number of ranks that the model cannot be divided among."""
    size, group_size = options.tensor_parallel_size, _group_size(config, options)
    try:
        return [shard(config.spec, Rank(index, size, group_size)) for index in range(size)]
    except IndivisibleError as error:
        sizes = ", ".join(map(str, possible_sizes(config.spec)))
        raise EngineboxError(
            f"--tensor-parallel-size {size} does not suit this model: {error}. These sizes do: {sizes}."
        ) from None


def _group_size(config: ModelConfig, options: ExportOptions) -> int:
    if config.quantization:
        return math.lcm(*packed_format(config.quantization).group_sizes)
    quantizer = Quantizer.for_options(options, config.declared_dtype)
    return (quantizer.group_size if quantizer else None) or 1
