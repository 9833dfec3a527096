"""Runs a bundle's TensorRT engine. Decode steps replay CUDA graphs; other steps are enqueued afresh."""

from __future__ import annotations

import bisect
import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ....trt_plugins.cubins import Cubins
from ....trt_plugins.driver import Device
from ....trt_plugins.errors import GpuError
from ....trt_plugins.paged_attention import PagedAttention
from ...bundle import KERNELS, Bundle
from ...manifest import BLOCK_SIZE
from ...options import EngineOptions
from ...step import OUTPUT_NAME, PICTURE_ROWS_NAME, Step, input_shapes
from . import sizing
from .compatibility import Platform, engine_info
from .errors import translated
from .logits import DeviceLogits
from .plan import LoadedPlan
from .staging import InputStaging, Mirror
from .vision import VisionEngine

if TYPE_CHECKING:
    from numpy.typing import NDArray

logger = logging.getLogger(__name__)

DECODE_PROFILE, MIXED_PROFILE = 0, 1


class TensorRtBackend:
    @translated()
    def __init__(self, bundle: Bundle, options: EngineOptions, platform: Platform) -> None:
        self.capacity = sizing.batch_limits(bundle.manifest, engine_info(bundle), options)
        self.cache_dtype = sizing.cache_dtype(
            bundle.manifest.dtype, platform.gpu.arch, options.kv_cache_dtype
        )
        self.description = f"{platform.gpu.name} ({bundle.manifest.target} {platform.trt.__version__})"
        self.device = Device()
        try:
            self._load(bundle, options, platform)
        except BaseException:
            self.close()
            raise

    def run(self, step: Step) -> DeviceLogits:
        with translated(self.device):
            self._enqueue(step)
        return self._logits

    def encode_picture(self, inputs: dict[str, NDArray[np.float32]]) -> NDArray[np.float32]:
        assert self._vision is not None
        with translated(self.device):
            self.device.make_current()
            return self._vision.encode(inputs)

    def close(self) -> None:
        self.device.close()

    def _enqueue(self, step: Step) -> None:
        self.device.make_current()
        # A step that drew no token was not waited for, and may still be reading the staging buffers.
        self.device.synchronize()
        if step.block_copies:
            count = len(step.block_copies)
            self._copies.host[: 2 * count] = np.ravel(step.block_copies)
            self._copies.upload(2 * count)
            self.attention.copy_blocks(self._copies.address, count, self.device.stream)

        tokens, sequences = len(step.token_ids), len(step.context_lens)
        picture_rows = 0
        if self._vision and step.picture_rows is not None:
            picture_rows = len(step.picture_rows)
            self._vision.stage(step.picture_rows)
        if tokens == sequences and self._graphs and not picture_rows:
            size = self._graph_sizes[bisect.bisect_left(self._graph_sizes, tokens)]
            self._staging.upload(step, padded_to=size)
            self.device.replay(self._graphs[size])
        else:
            self._staging.upload(step)
            self._set_shapes(
                self._mixed_context, tokens, sequences, max(len(step.logit_rows), 1), picture_rows
            )
            self._plan.enqueue(self._mixed_context, self.attention)

    def _load(self, bundle: Bundle, options: EngineOptions, platform: Platform) -> None:
        device, manifest, max_sequences = self.device, bundle.manifest, self.capacity.max_num_seqs
        free_at_start, _ = device.free_and_total_bytes()
        cubins = Cubins(device, bundle.path / KERNELS)
        self._staging = InputStaging(device, self.capacity)
        self._copies = Mirror(device, 2 * max_sequences, np.int32)
        self._logits = DeviceLogits(device, cubins, manifest, max_rows=max_sequences)
        addresses = {**self._staging.addresses, OUTPUT_NAME: self._logits.address}
        self._vision = None
        self._hidden_size = manifest.vision.hidden_size if manifest.vision else None
        if manifest.vision:
            step_tokens = self.capacity.max_num_batched_tokens
            self._vision = VisionEngine(platform.trt, device, bundle, manifest.vision, step_tokens)
            addresses[PICTURE_ROWS_NAME] = self._vision.step_rows.address
        self._plan = LoadedPlan(platform.trt, device, bundle, addresses)

        # TensorRT allocates on a context's first run, so each runs once before free memory is measured.
        self._mixed_context = self._warm_context(MIXED_PROFILE, max_sequences)
        self._graph_sizes = [] if options.enforce_eager else sizing.graph_sizes(max_sequences)
        # One context each: changing a context's shapes invalidates a graph captured from it.
        contexts = {size: self._warm_context(DECODE_PROFILE, size) for size in self._graph_sizes}
        self._plan.save_jit_cache()

        free, total = device.free_and_total_bytes()
        block_bytes = BLOCK_SIZE * sizing.token_bytes(manifest.geometry, self.cache_dtype)
        num_blocks = sizing.pool_blocks(options, block_bytes, free_at_start - free, free, total)
        self.capacity = replace(self.capacity, num_blocks=num_blocks)
        self.attention = PagedAttention(
            device, cubins, self.cache_dtype, manifest.geometry.num_layers, num_blocks
        )

        self._graphs = self._capture(contexts)

    def _set_shapes(
        self, context: int, tokens: int, sequences: int, rows: int, picture_rows: int = 0
    ) -> None:
        shapes = input_shapes(tokens, sequences, self._staging.table_width, rows)
        if self._hidden_size:
            shapes[PICTURE_ROWS_NAME] = max(picture_rows, 1), self._hidden_size
        self._plan.set_shapes(context, shapes)

    def _warm_context(self, profile: int, size: int) -> int:
        context = self._plan.add_context(profile, is_captured=profile == DECODE_PROFILE)
        self._set_shapes(context, size, size, size)
        self._run_empty_rows(context, size, attention=None)
        return context

    def _capture(self, contexts: dict[int, int]) -> dict[int, int]:
        """A graph for each size, or none at all."""
        for size, context in contexts.items():
            self._run_empty_rows(context, size, self.attention)  # no kernel's first launch may be captured
        try:
            return {size: self._plan.capture(context, self.attention) for size, context in contexts.items()}
        except GpuError as error:
            if not self.device.is_sound():
                raise
            logger.warning("CUDA graphs cannot be used, so decoding will be slower. %s", error)
            return {}

    def _run_empty_rows(self, context: int, size: int, attention: PagedAttention | None) -> None:
        self._staging.upload_padding(size)
        self._plan.enqueue(context, attention)
        self.device.synchronize()
