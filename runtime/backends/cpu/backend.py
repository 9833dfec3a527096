"""Runs a bundle's graph on ONNX Runtime."""

from __future__ import annotations

import math
import mmap
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime

from ...bundle import GRAPH, VISION_GRAPH, WEIGHTS, Bundle
from ...draws import NO_TOKEN, draw_token, log_total
from ...errors import EngineboxError
from ...options import Capacity, EngineOptions
from ...step import INPUT_NAMES, KV_POOL_NAME, OUTPUT_NAME, PICTURE_ROWS_NAME, Step
from .library import chosen_instruction_set, library_path, use_threads
from .machine import usable_cores
from .pool import pool_blocks, pool_dtype, pool_shape

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Large enough for full speed; any larger and a long prompt would only stall the other streams longer.
_DEFAULT_BATCHED_TOKENS = 512


class HostLogits:
    def __init__(self, values: NDArray[np.float32], token_count: int) -> None:
        self._values = values
        self._token_count = token_count

    def draw(self, draws: NDArray[np.void]) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        token_ids = np.empty(len(draws), np.int32)
        logprobs = np.zeros(len(draws), np.float32)
        for index, draw in enumerate(draws):
            row = self._values[draw["row"]]
            token = token_ids[index] = draw_token(row[: self._token_count], draw)
            if draw["wants_logprob"] and token != NO_TOKEN:
                logprobs[index] = row[token] - np.float32(log_total(row))
        return token_ids, logprobs

    def row(self, index: int) -> NDArray[np.float32]:
        return self._values[index]


class CpuBackend:
    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        manifest = bundle.manifest
        dtype = pool_dtype(manifest.dtype, options.kv_cache_dtype)
        self.capacity = Capacity(
            max_model_len=options.context_length(manifest.geometry),
            max_num_seqs=options.max_num_seqs,
            max_num_batched_tokens=options.max_num_batched_tokens or _DEFAULT_BATCHED_TOKENS,
            num_blocks=pool_blocks(manifest.geometry, dtype, options, manifest.files[WEIGHTS].size),
        )
        self.pool = _untouched_array(pool_shape(manifest.geometry, dtype, self.capacity.num_blocks), dtype)
        threads = options.threads or usable_cores()
        instruction_set = chosen_instruction_set()
        self.description = (
            f"the CPU (ONNX Runtime {onnxruntime.__version__}, {instruction_set}, {threads} threads)"
        )
        self._session = open_session(str(bundle.path / GRAPH), instruction_set, threads)
        self._token_count = manifest.vocabulary.token_count
        self._vision_session = None
        if manifest.vision:
            self._vision_session = open_session(
                str(bundle.path / VISION_GRAPH), instruction_set, threads, rare=True
            )
            self._no_picture_rows = np.zeros((1, manifest.vision.hidden_size), np.float32)

    def run(self, step: Step) -> HostLogits:
        for source, destination in step.block_copies:
            self.pool[:, destination] = self.pool[:, source]
        feed = {name: getattr(step, name) for name in INPUT_NAMES}
        feed[KV_POOL_NAME] = self.pool.view(np.uint8)
        if self._vision_session:
            feed[PICTURE_ROWS_NAME] = (
                self._no_picture_rows if step.picture_rows is None else step.picture_rows
            )
        (logits,) = self._session.run([OUTPUT_NAME], feed)
        return HostLogits(logits, self._token_count)

    def encode_picture(self, inputs: dict[str, NDArray[np.float32]]) -> NDArray[np.float32]:
        assert self._vision_session is not None
        return self._vision_session.run([PICTURE_ROWS_NAME], inputs)[0]

    def close(self) -> None:
        del self._session, self._vision_session, self.pool


def open_session(graph: str, instruction_set: str, threads: int, rare: bool = False) -> Any:
    """A session that runs rarely holds on to no memory between its runs."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library_path(instruction_set)))
    # Our operators have threads of their own (ops/team.h), which these must not spin against.
    use_threads(instruction_set, threads)
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Export has fused all there is to fuse, and shapes change at every step.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False
    options.enable_cpu_mem_arena = not rare
    options.log_severity_level = 3
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        raise EngineboxError(
            f"ONNX Runtime cannot load {graph} ({error}). Export the model again or, if threads could not "
            "be started, lower --threads."
        ) from None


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
