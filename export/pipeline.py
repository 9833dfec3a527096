"""The steps from a checkpoint to a bundle."""

from __future__ import annotations

import logging
from importlib import metadata
from pathlib import Path
from typing import cast

from ..runtime.bundle import bundle, manifest
from .atomic_folder import staged
from .checkpoint.config import generation_defaults, read_config
from .checkpoint.files import Checkpoint
from .checkpoint.sizes import geometry_of, lora_room
from .checkpoint.vision_config import read_vision, why_left_out
from .options import ExportOptions
from .room import check_room_to_export
from .source_model import SourceModel
from .targets.build import build_engine, resolve_gpu_arch
from .tokenizer.convert import export_tokenizer
from .verify.reference_run import compute_reference

logger = logging.getLogger(__name__)

_TOOLS = ("enginebox", "onnx", "tokenizers", "transformers")


def export_checkpoint(
    checkpoint: Checkpoint, destination: Path, options: ExportOptions, verify: bool = False
) -> None:
    config = read_config(checkpoint.folder, options)
    gpu_arch = None if options.target == "cpu" else resolve_gpu_arch(options.target, options.gpu_arch)
    check_room_to_export(options, destination, config)
    model = SourceModel(checkpoint, config, options)
    rounding = "" if model.dtype == model.stored_dtype else f" (converted from {model.stored_dtype})"
    logger.info(
        "Exporting %s for the %s target, in %s%s", checkpoint.name, options.target, model.dtype, rounding
    )

    with staged(destination) as folder:
        vocabulary, tokenizer_eos = export_tokenizer(checkpoint.tokenizer_folder, config, folder)
        vision = None
        is_text_only = options.language_model_only or config.pooling is not None
        if not is_text_only:
            vision = read_vision(checkpoint, config, model.tensors, folder / bundle.TOKENIZER)
        left_out = (
            None
            if vision or config.pooling
            else why_left_out(config, model.tensors, options.language_model_only)
        )
        if left_out:
            logger.info("The bundle takes only text, because %s.", left_out)
        description = manifest.Manifest(
            target=cast(manifest.Target, options.target),
            dtype=cast(manifest.Dtype, model.dtype),
            quantization=options.quantize or (model.packed.format.method if model.packed else None),
            source=manifest.Source(
                checkpoint.name, checkpoint.revision, config.model_type, options.hf_overrides
            ),
            task=config.task,
            pooling=config.pooling.entry if config.pooling else None,
            tensor_parallel_size=options.tensor_parallel_size,
            geometry=geometry_of(model.rank_specs[0]),
            vocabulary=vocabulary,
            vision=vision.entry if vision else None,
            vision_left_out=left_out,
            lora=lora_room(model.rank_specs[0], config.names, options),
            generation=generation_defaults(checkpoint.folder, config, tokenizer_eos),
            tools={name: metadata.version(name) for name in _TOOLS},
        )
        model.write_graph(folder, gpu_arch, vision.config if vision else None)
        if gpu_arch:
            compute_reference(folder, description).save(folder / bundle.REFERENCE_LOGITS)
            description = build_engine(folder, folder, description, gpu_arch)
        bundle.seal(folder, description)
        if verify:
            from .verify.compare import verify_bundle
            from .verify.reference_model import ReferenceModel  # imports torch

            reference = ReferenceModel(checkpoint, config, model.tensors, model.packed)
            verify_bundle(bundle.Bundle.read(folder), reference, model.quantizer)
