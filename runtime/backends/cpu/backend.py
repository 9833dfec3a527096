"""Runs a bundle's graph on ONNX Runtime."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Callable

import numpy as np
import onnxruntime

from ...bundle.bundle import GRAPH, WEIGHTS, Bundle
from ...bundle.manifest import Geometry, blocks_for
from ...options import EngineOptions
from ...sampling.draws import Drawn, Draws
from ...sampling.host_draws import HostDraws
from ...util.machine import usable_cores
from ..kv_layout import kv_layout
from ..parallel.ranks import ALONE, Ranks
from ..step import IMAGE_ROWS_NAME, INPUT_NAMES, STATE_SLOTS_NAME, Step
from .adapters import HostAdapters
from .cache_precision import TRIAL_TOKENS, safe_cache_dtype
from .library import chosen_instruction_set
from .pool import Pools, pool_capacity, pool_dtype
from .session import Session
from .shared_memory import join_ranks
from .vision import VisionTower
from .weights import copy_fits

if TYPE_CHECKING:
    from concurrent.futures import Future

    from numpy.typing import NDArray


class HostLogits:
    def __init__(self, values: NDArray[np.float32], token_count: int) -> None:
        self._values = values
        self._token_count = token_count

    def draw(self, draws: Draws) -> Callable[[], Drawn]:
        drawn = HostDraws(draws, self.row, self._token_count).answer_all()
        return lambda: drawn

    def row(self, index: int) -> NDArray[np.float32]:
        return self._values[index]

    def rows(self, count: int) -> NDArray[np.float32]:
        return self._values[:count]


class CpuBackend:
    runs_ahead = False

    def __init__(self, bundle: Bundle, options: EngineOptions, ranks: Ranks = ALONE) -> None:
        manifest = bundle.manifest
        dtype = pool_dtype(manifest.dtype, options.kv_cache_dtype)
        threads = options.threads or usable_cores()
        instruction_set = chosen_instruction_set()
        self.description = (
            f"the CPU (ONNX Runtime {onnxruntime.__version__}, {instruction_set}, {threads} threads)"
        )
        self._adapters = manifest.lora and HostAdapters(bundle, options.adapters)
        # The ranks share the machine's memory, so rank 0 looks at it before any of them takes its part.
        weight_bytes = sum(bundle.for_rank(rank).record(WEIGHTS).size for rank in range(ranks.size))
        may_copy = ranks.first(copy_fits(weight_bytes))
        self._shared_memory = join_ranks(ranks, instruction_set)
        self._session = Session(
            bundle.file(GRAPH), bundle.file(WEIGHTS), instruction_set, threads, may_copy=may_copy
        )
        self._token_count = manifest.vocabulary.token_count
        self._vision = None
        if manifest.vision:
            self._vision = VisionTower(bundle, instruction_set, threads)
            self._no_image_rows = np.zeros((1, manifest.vision.hidden_size), np.float32)

        geometry = manifest.geometry
        self._layout = kv_layout(geometry, options.context_length(geometry))
        self._input_names = (*INPUT_NAMES, STATE_SLOTS_NAME) if geometry.state_sizes else INPUT_NAMES
        if options.kv_cache_dtype == "auto" and dtype == "int16":
            dtype = ranks.led(partial(safe_cache_dtype, bundle), partial(self._run_trial, geometry))
        if self._adapters:
            weight_bytes += ranks.size * self._adapters.size
        self.capacity = capacity = pool_capacity(geometry, dtype, options, weight_bytes, ranks.size)
        self.pools = Pools(geometry, self._layout, dtype, capacity.num_blocks, capacity.num_state_slots)
        self.memory_bytes = weight_bytes + ranks.size * sum(
            pool.nbytes for pool in self.pools.inputs.values()
        )

    def run(self, step: Step) -> HostLogits:
        return HostLogits(self._logits(step, self.pools), self._token_count)

    def _run_trial(self, geometry: Geometry, step: Step, dtype: str) -> NDArray[np.float32]:
        return self._logits(step, Pools(geometry, self._layout, dtype, blocks_for(TRIAL_TOKENS), 1))

    def _logits(self, step: Step, pools: Pools) -> NDArray[np.float32]:
        groups = len(self._layout.windows)
        step = step.in_groups(groups)
        for source, destination in step.block_copies:
            pools.kv[:, destination] = pools.kv[:, source]
        feed = {name: getattr(step, name) for name in self._input_names}
        feed.update(pools.inputs)
        if self._adapters:
            feed.update(self._adapters.inputs(step))
        if groups > 1:  # the graph takes the groups' arrays end to end
            feed["slots"] = step.slots.ravel()
            feed["block_tables"] = np.concatenate(step.block_tables)
        if self._vision:
            feed[IMAGE_ROWS_NAME] = self._no_image_rows if step.image_rows is None else step.image_rows
        return self._session.run(feed)

    def encode_image(self, inputs: dict[str, NDArray[np.float32]]) -> Future[NDArray[np.float32]]:
        assert self._vision is not None
        return self._vision.encode(inputs)

    def close(self) -> None:
        if self._vision:
            self._vision.close()
        del self._session, self._shared_memory, self._vision, self._adapters, self.pools
