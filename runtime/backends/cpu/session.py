"""One graph, loaded into ONNX Runtime with our operators."""

from __future__ import annotations

import contextlib
import mmap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime

from ...errors import EngineboxError
from .library import library_path, use_threads

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Earlier versions may copy a mapping that they are given.
_BORROWS_MAPPINGS = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 32)


class Session:
    def __init__(
        self, graph: Path, weights: Path, instruction_set: str, threads: int, rare: bool = False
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
        if _BORROWS_MAPPINGS and weights.stat().st_size:
            self._weights = _in_huge_pages(weights)  # it must outlive every run
            options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
            options.add_external_initializers_from_files_in_memory(
                [weights.name], [self._weights], [len(self._weights)]
            )
        try:
            self._session = onnxruntime.InferenceSession(
                str(graph), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            raise EngineboxError(
                f"ONNX Runtime cannot load {graph} ({error}). Export the model again or, if threads could not "
                "be started, lower --threads."
            ) from None
        self._output_names = [output.name for output in self._session.get_outputs()]

    def run(self, feed: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        (output,) = self._session.run(self._output_names, feed)
        return output


def _in_huge_pages(path: Path) -> mmap.mmap:
    """ONNX Runtime would map each tensor by itself, and so in small pages, which are slower to read."""
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with contextlib.suppress(AttributeError, OSError):  # not every system has them
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping
