"""Opens a checkpoint's weights, and writes them as a graph for one target."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..runtime.backends.step import IMAGE_ROWS_NAME, OUTPUT_NAME
from ..runtime.bundle import bundle
from ..runtime.bundle.adapter_sites import AdapterSites
from ..runtime.errors import EngineboxError
from ..runtime.util.progress import progress_bar
from ..trt_plugins.interface import supports_fp8
from .checkpoint.config import ModelConfig
from .checkpoint.files import Checkpoint
from .checkpoint.shards import rank_specs
from .checkpoint.sizes import bundle_dtype
from .checkpoint.vision_config import VisionConfig
from .checkpoint.weights import Weights
from .graph.adapter_room import AdapterRoom
from .graph.decoder import DecoderGraph
from .graph.onnx_writer import OnnxWriter
from .graph.target import Target
from .graph.vision import VisionGraph
from .options import ExportOptions
from .quantization.config import IGNORED_TENSORS, KV_CACHE_SCALES, packed_format, warn_of_unknown_keys
from .quantization.packed import PackedReader
from .quantization.rounding import Quantizer
from .targets.cpu import CpuTarget
from .targets.tensorrt import TensorRtTarget
from .tensors import Tensors

logger = logging.getLogger(__name__)

_WRITE_BYTES = 32 << 20


class SourceModel:
    """A checkpoint's weights, and how the options have them written."""

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, options: ExportOptions) -> None:
        self._config = config
        self._options = options
        self.rank_specs = rank_specs(config, options)
        packing = packed_format(config.quantization) if config.quantization else None
        if packing and options.quantize:
            raise EngineboxError(
                f"{checkpoint.name} is quantised already, with {packing.method}. Drop --quantize."
            )
        if packing and config.quantization:
            warn_of_unknown_keys(packing, config.quantization)
        self.tensors = Tensors(checkpoint.weight_files)
        has_kv_scales = any(re.fullmatch(KV_CACHE_SCALES, name) for name in self.tensors.stored_names())
        if has_kv_scales or (packing and packing.rounds_kv_cache):
            logger.warning(
                "The checkpoint has scales for a quantised KV cache, which are not used. --kv-cache-dtype "
                "chooses the cache's type."
            )
        self.packed = PackedReader(self.tensors, packing) if packing else None
        embedding = Weights(self.tensors, config.spec, config.names, self.packed).embedding()
        self.stored_dtype = config.declared_dtype if embedding.scaling else embedding.values.dtype.name
        self.dtype = bundle_dtype(self.stored_dtype, config.spec, options)
        self.quantizer = Quantizer.for_options(options, self.dtype)

    def write_graph(self, folder: Path, gpu_arch: str | None, vision: VisionConfig | None = None) -> None:
        spec, names = self._config.spec, self._config.names
        if self.packed:
            self.packed.gpu_arch = gpu_arch
        self._write_decoders(folder, gpu_arch, takes_images=vision is not None)
        ignored = [names.ignored, KV_CACHE_SCALES]
        if pooling := self._config.pooling:
            ignored += [rf"{re.escape(head)}\..*" for head in names.lm_head]
            if pooling.dense:
                np.savez(folder / bundle.HEAD, allow_pickle=False, **pooling.dense_weights(self.tensors))
        if vision:
            with self._writing([folder / bundle.VISION_WEIGHTS], gpu_arch) as (target,):
                VisionGraph(vision, self.tensors, self.packed, target, spec.hidden_size).emit()
                target.writer.save(folder / bundle.VISION_GRAPH, IMAGE_ROWS_NAME, ["rows", spec.hidden_size])
        elif names.vision:
            ignored.append(names.vision)
        self.tensors.check_all_used("|".join([*ignored, IGNORED_TENSORS] if self.packed else ignored))
        if self.packed and self.packed.format.rounds_activations:
            _warn_of_wide_activations(self.packed)

    def _write_decoders(self, folder: Path, gpu_arch: str | None, takes_images: bool) -> None:
        """All ranks write a layer before any writes the next, so that it is read from disk only once."""
        specs, names = self.rank_specs, self._config.names
        weight_files = bundle.rank_paths(folder, bundle.WEIGHTS, len(specs))
        graph_files = bundle.rank_paths(folder, bundle.GRAPH, len(specs))
        with self._writing(weight_files, gpu_arch) as targets:
            emitting = []
            for spec, target in zip(specs, targets, strict=True):
                if limits := self._options.lora:
                    target.adapters = AdapterRoom(target.writer, limits)
                weights = Weights(self.tensors, spec, names, self.packed, self.quantizer)
                emitting.append(DecoderGraph(spec, weights, target, takes_images).emit())
            with progress_bar("Writing weights", len(specs[0].layers) + 2, unit="layer") as bar:
                for _ in zip(*emitting, strict=True):
                    bar.update()
            for spec, target, file in zip(specs, targets, graph_files, strict=True):
                target.writer.save(file, OUTPUT_NAME, ["rows", 1 if spec.rank.index else spec.output_size])
        if rooms := [target.adapters for target in targets if target.adapters]:
            ignored = names.ignored if takes_images else f"{names.ignored}|{names.vision}"
            shapes = rooms[0].shapes  # rank 0 has a part of every module
            site_files = bundle.rank_paths(folder, bundle.ADAPTER_SITES, len(specs))
            for room, file in zip(rooms, site_files, strict=True):
                AdapterSites(room.sites, shapes, ignored).write(file)

    @contextlib.contextmanager
    def _writing(self, weight_files: list[Path], gpu_arch: str | None) -> Iterator[list[Target]]:
        with contextlib.ExitStack() as stack:
            # Large writes get large pages in the kernel's cache, from which serving reads a tenth faster.
            files = [stack.enter_context(path.open("wb", buffering=_WRITE_BYTES)) for path in weight_files]
            targets = [self._target(OnnxWriter(file), gpu_arch) for file in files]
            yield targets
        widened: dict[str, list[int]] = {}
        for target in targets:
            for how, growth in target.widened.items():
                widened.setdefault(how, []).extend(growth)
        for how, growth in widened.items():
            logger.warning(
                "Widened %d matrices %s. That costs %.1f MB more memory.", len(growth), how, sum(growth) / 1e6
            )

    def _target(self, writer: OnnxWriter, gpu_arch: str | None) -> Target:
        if gpu_arch is None:
            is_as_stored = self._options.dtype == "auto" and self.dtype == self.stored_dtype
            return CpuTarget(writer, None if is_as_stored else self.dtype, self.dtype == "float32")
        if self._options.quantize == "fp8" and not supports_fp8(gpu_arch):
            raise EngineboxError(f"--quantize fp8 needs sm89 or later, not {gpu_arch}. Use int8.")
        return TensorRtTarget(writer, self.dtype, self._options.target == "tensorrt-rtx", gpu_arch)


def _warn_of_wide_activations(packed: PackedReader) -> None:
    matrices = len(packed.shapes) + sum(experts for experts, *_ in packed.fused.values())
    if wide := matrices - len(packed.activations):
        logger.warning(
            "The checkpoint also quantises activations. For %d of its %d quantised matrices they stay in 16 bits "
            "or more: only FP8 by tensor or row from sm89, and NVFP4 from sm100, run in their own arithmetic.",
            wide,
            matrices,
        )
