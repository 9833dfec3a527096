"""Runs a bundle's graph on ONNX Runtime."""

from __future__ import annotations

import math
import mmap
from functools import partial
from typing import TYPE_CHECKING, Any, Callable

import numpy as np
import onnxruntime

from ...bundle.bundle import GRAPH, VISION_GRAPH, VISION_WEIGHTS, WEIGHTS, Bundle
from ...bundle.manifest import Manifest, blocks_for
from ...errors import EngineboxError
from ...options import Capacity, EngineOptions
from ...sampling.draws import Drawn, Draws
from ...sampling.host_draws import HostDraws
from ...util.machine import usable_cores
from ..step import IMAGE_ROWS_NAME, INPUT_NAMES, KV_POOL_NAME, Step
from .cache_precision import TRIAL_TOKENS, safe_cache_dtype
from .library import chosen_instruction_set
from .pool import pool_blocks, pool_dtype, pool_shape
from .session import Session

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Large enough for full speed; any larger and a long prompt would only stall the other streams longer.
_DEFAULT_BATCHED_TOKENS = 512


class HostLogits:
    def __init__(self, values: NDArray[np.float32], token_count: int) -> None:
        self._values = values
        self._token_count = token_count

    def draw(self, draws: Draws) -> Callable[[], Drawn]:
        drawn = HostDraws(draws, self.row, self._token_count).answer_all()
        return lambda: drawn

    def row(self, index: int) -> NDArray[np.float32]:
        return self._values[index]


class CpuBackend:
    runs_ahead = False

    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        manifest = bundle.manifest
        dtype = pool_dtype(manifest.dtype, options.kv_cache_dtype)
        threads = options.threads or usable_cores()
        instruction_set = chosen_instruction_set()
        self.description = (
            f"the CPU (ONNX Runtime {onnxruntime.__version__}, {instruction_set}, {threads} threads)"
        )
        self._session = Session(bundle.path / GRAPH, bundle.path / WEIGHTS, instruction_set, threads)
        self._token_count = manifest.vocabulary.token_count
        self._vision_session = None
        if manifest.vision:
            self._vision_session = Session(
                bundle.path / VISION_GRAPH, bundle.path / VISION_WEIGHTS, instruction_set, threads, rare=True
            )
            self._no_image_rows = np.zeros((1, manifest.vision.hidden_size), np.float32)

        if options.kv_cache_dtype == "auto" and dtype == "int16":
            dtype = safe_cache_dtype(manifest, partial(self._run_trial, manifest))
        self.capacity = Capacity(
            max_model_len=options.context_length(manifest.geometry),
            max_num_seqs=options.max_num_seqs,
            max_num_batched_tokens=options.max_num_batched_tokens or _DEFAULT_BATCHED_TOKENS,
            num_blocks=pool_blocks(manifest.geometry, dtype, options, manifest.files[WEIGHTS].size),
        )
        self.pool = _untouched_array(pool_shape(manifest.geometry, dtype, self.capacity.num_blocks), dtype)

    def run(self, step: Step) -> HostLogits:
        for source, destination in step.block_copies:
            self.pool[:, destination] = self.pool[:, source]
        return HostLogits(self._logits(step, self.pool), self._token_count)

    def _run_trial(self, manifest: Manifest, step: Step, dtype: str) -> NDArray[np.float32]:
        pool = _untouched_array(pool_shape(manifest.geometry, dtype, blocks_for(TRIAL_TOKENS)), dtype)
        return self._logits(step, pool)

    def _logits(self, step: Step, pool: NDArray[Any]) -> NDArray[np.float32]:
        feed = {name: getattr(step, name) for name in INPUT_NAMES}
        feed[KV_POOL_NAME] = pool.view(np.uint8)
        if self._vision_session:
            feed[IMAGE_ROWS_NAME] = self._no_image_rows if step.image_rows is None else step.image_rows
        return self._session.run(feed)

    def encode_image(self, inputs: dict[str, NDArray[np.float32]]) -> NDArray[np.float32]:
        assert self._vision_session is not None
        return self._vision_session.run(inputs)

    def close(self) -> None:
        del self._session, self._vision_session, self.pool


def _untouched_array(shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """Page-aligned zeros that take up memory only once they are written."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise EngineboxError(
            f"Cannot reserve {size / 2**30:.1f} GiB for the KV cache ({error.strerror}). Lower --kv-cache-tokens."
        ) from None
    return np.frombuffer(memory, dtype).reshape(shape)
