"""One graph, loaded into ONNX Runtime with our operators."""

from __future__ import annotations

import mmap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime

from ...errors import EngineboxError
from .library import library_path, use_threads
from .weights import WeightsFile

if TYPE_CHECKING:
    from numpy.typing import NDArray

_TAKES_MEMORY = hasattr(onnxruntime.SessionOptions, "add_external_initializers_from_files_in_memory")
# Earlier versions make their own copy of the memory that they are given.
_BORROWS_MEMORY = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 32)


class Session:
    def __init__(
        self,
        graph: Path,
        weights: Path,
        instruction_set: str,
        threads: int,
        rare: bool = False,
        may_copy: bool = True,
    ) -> None:
        """A session that runs rarely holds on to no memory between its runs."""
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library(str(library_path(instruction_set)))
        # Our operators have threads of their own (ops/common/thread_pool.h), which these must not spin against.
        use_threads(instruction_set, threads)
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Export has fused all there is to fuse, and shapes change at every step.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_pattern = False
        options.enable_cpu_mem_arena = not rare
        options.log_severity_level = 3
        file = WeightsFile(weights)
        is_copied = _TAKES_MEMORY and may_copy and file.has_room_for_copy()
        memory = None
        # Left to map the file for itself, ONNX Runtime refuses to follow a link out of the graph's folder.
        if file.size and _TAKES_MEMORY and (_BORROWS_MEMORY or is_copied or weights.is_symlink()):
            memory = file.copied(threads) if is_copied and _BORROWS_MEMORY else file.mapped()
            _hand_over(file, memory, options)
        try:
            self._session = onnxruntime.InferenceSession(
                str(graph), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            raise EngineboxError(
                f"ONNX Runtime cannot load {graph} ({error}). If threads or memory ran out, lower --threads "
                "or --kv-cache-tokens. Otherwise export the model again with this version of enginebox."
            ) from None
        file.check_unchanged()
        self._borrowed = memory if _BORROWS_MEMORY else None  # it must outlive every run
        self._mapped_file = None if is_copied else file
        self._output_names = [output.name for output in self._session.get_outputs()]

    def run(self, feed: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        (output,) = self._session.run(self._output_names, feed)
        if self._mapped_file:
            self._mapped_file.check_unchanged()
        return output


def _hand_over(file: WeightsFile, memory: mmap.mmap, options: onnxruntime.SessionOptions) -> None:
    if _BORROWS_MEMORY:
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    options.add_external_initializers_from_files_in_memory([file.path.name], [memory], [len(memory)])
