"""The steps from a checkpoint to a bundle."""

from __future__ import annotations

import logging
from importlib import metadata
from pathlib import Path
from typing import cast

from ..runtime import bundle, manifest
from ..runtime.step import OUTPUT_NAME
from .checkpoint import Checkpoint
from .config import generation_defaults, read_config
from .cpu_target import CpuTarget
from .engine_build import build_engine, resolve_gpu_arch
from .graph import DecoderGraph
from .onnx_writer import OnnxWriter
from .options import ExportOptions
from .sizes import bundle_dtype, geometry_of
from .staging import staged
from .target import Target
from .tensorrt_target import TensorRtTarget
from .tensors import Tensors
from .tokenizer import export_tokenizer
from .weights import Weights

logger = logging.getLogger(__name__)

_TOOLS = ("enginebox", "onnx", "tokenizers", "transformers")


def export_checkpoint(checkpoint: Checkpoint, destination: Path, options: ExportOptions) -> None:
    config = read_config(checkpoint.folder)
    gpu_arch = None if options.target == "cpu" else resolve_gpu_arch(options.target, options.gpu_arch)
    spec = config.spec
    tensors = Tensors(checkpoint.weight_files)
    weights = Weights(tensors, spec, config.names)
    stored_dtype = weights.embedding().values.dtype.name
    dtype = bundle_dtype(stored_dtype, spec, options)
    rounding = "" if dtype == stored_dtype else f" (converted from {stored_dtype})"
    logger.info("Exporting %s for the %s target, in %s%s", checkpoint.name, options.target, dtype, rounding)

    with staged(destination) as folder:
        vocabulary, tokenizer_eos = export_tokenizer(checkpoint.tokenizer_folder, config, folder)
        generation = generation_defaults(checkpoint.folder, config, tokenizer_eos)
        with (folder / bundle.WEIGHTS).open("wb") as weights_file:
            writer = OnnxWriter(weights_file)
            DecoderGraph(spec, weights, _target(writer, dtype, options)).emit()
        tensors.check_all_used(config.names.ignored)
        writer.save(folder / bundle.GRAPH, OUTPUT_NAME, ["rows", spec.vocab_size])

        description = manifest.Manifest(
            target=cast(manifest.Target, options.target),
            dtype=cast(manifest.Dtype, dtype),
            source=manifest.Source(checkpoint.name, checkpoint.revision, config.model_type),
            geometry=geometry_of(spec),
            vocabulary=vocabulary,
            generation=generation,
            tools={name: metadata.version(name) for name in _TOOLS},
        )
        if gpu_arch:
            description = build_engine(folder, folder, description, gpu_arch)
        bundle.seal(folder, description)


def _target(writer: OnnxWriter, dtype: str, options: ExportOptions) -> Target:
    if options.target == "cpu":
        return CpuTarget(writer, None if options.dtype == "auto" else dtype)
    return TensorRtTarget(writer, dtype)
