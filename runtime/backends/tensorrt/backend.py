"""Runs a bundle's TensorRT engine. `run` only queues a step, as a CUDA graph if it is small enough."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Callable

import numpy as np

from ....trt_plugins import probe
from ....trt_plugins.communicator import Communicator
from ....trt_plugins.cubins import Cubins
from ....trt_plugins.delta_net import DeltaNets
from ....trt_plugins.driver import Device
from ....trt_plugins.errors import GpuError
from ....trt_plugins.interface import ALL_REDUCE_PLUGIN_NAME, DELTA_NET_PLUGIN_NAME, EXPERTS_PLUGIN_NAME
from ....trt_plugins.profiles import PROFILES, profile_for
from ...bundle.bundle import EXPERTS, KERNELS, Bundle
from ...options import Capacity, EngineOptions
from ...sampling.draws import DRAW, Draw, Draws
from ..parallel.ranks import ALONE, Ranks
from ..step import (
    ADAPTER_IDS_NAME,
    FIRST_PLACEHOLDER,
    IMAGE_ROWS_NAME,
    OUTPUT_NAME,
    STATE_SLOTS_NAME,
    Step,
    input_shapes,
)
from . import sizing
from .adapters import DeviceAdapters
from .compatibility import Platform, engine_info
from .errors import translated
from .experts import load_experts
from .graphs import GraphKey, GraphKeys
from .joining import join_ranks
from .logits import DeviceLogits
from .plan import LoadedPlan
from .pools import Pools
from .staging import InputStaging, Mirror
from .vision import VisionEngine

if TYPE_CHECKING:
    from concurrent.futures import Future

    from numpy.typing import NDArray

logger = logging.getLogger(__name__)


class TensorRtBackend:
    runs_ahead = True

    @translated()
    def __init__(
        self, bundle: Bundle, options: EngineOptions, platform: Platform, ranks: Ranks = ALONE
    ) -> None:
        self.capacity = sizing.batch_limits(bundle.manifest, engine_info(bundle), options)
        self.cache_dtype = sizing.cache_dtype(
            bundle.manifest.dtype, platform.gpu.arch, options.kv_cache_dtype
        )
        self.description = f"{platform.gpu.name} ({bundle.manifest.target} {platform.trt.__version__})"
        self._ranks = ranks
        self._communicator: Communicator | None = None
        self.device = Device(probe.require_gpus(ranks.size)[ranks.rank])
        try:
            self._load(bundle, options, platform)
        except BaseException:
            self.close()
            raise

    def run(self, step: Step) -> DeviceLogits:
        with translated(self.device):
            self._enqueue(step.in_groups(len(self.capacity.windows)))
        return self._logits

    def encode_image(self, inputs: dict[str, NDArray[np.float32]]) -> Future[NDArray[np.float32]]:
        assert self._vision is not None
        return self._vision.encode(inputs)

    def close(self) -> None:
        if self._communicator:
            self._communicator.abandon()  # or a step that is still queued could wait for ever
        self.device.close()

    def _enqueue(self, step: Step) -> None:
        tokens, sequences = len(step.token_ids), len(step.context_lens)
        key = self._graph_keys.for_step(tokens, sequences) if self._graphs else None
        self.device.make_current()
        # The step before may still run, but must have read the staging buffers.
        self.device.wait(self._staged)
        try:
            self._stage(step, key.tokens if key else tokens)
        finally:
            self.device.record(self._staged)

        if key:
            self.device.replay(self._graphs[key])
        else:
            context = self._eager_contexts[profile_for(tokens)]
            self._set_shapes(context, tokens, sequences, rows=max(len(step.logit_rows), 1))
            self._plan.enqueue(context, self.pools.for_step(sequences, tokens > sequences))

    def _stage(self, step: Step, padded_tokens: int) -> None:
        if step.block_copies:
            self._copies.send(np.array(step.block_copies, np.int32).ravel())
            self.pools.kv.copy_blocks(self._copies.address, len(step.block_copies), self.device.stream)
        if step.image_rows is not None:
            self._image_rows.send(step.image_rows.ravel())
        if self._adapters:
            step = self._adapters.with_slots(step)
        self._staging.upload(step, padded_tokens, min(padded_tokens, self.capacity.max_num_seqs))
        if step.token_ids.min() <= FIRST_PLACEHOLDER:
            self._logits.feed(self._staging.addresses["token_ids"], len(step.token_ids))

    def _load(self, bundle: Bundle, options: EngineOptions, platform: Platform) -> None:
        device, manifest, max_sequences = self.device, bundle.manifest, self.capacity.max_num_seqs
        step_tokens = self.capacity.max_num_batched_tokens
        free_at_start, _ = device.free_and_total_bytes()
        if self._ranks.size > 1:
            self._communicator = join_ranks(device, self._ranks)
        cubins = Cubins(device, bundle.path / KERNELS)
        self._geometry = manifest.geometry
        self._staging = InputStaging(device, self.capacity, manifest)
        self._staged = device.create_event()
        self._copies = Mirror(device, 2 * max_sequences * len(self.capacity.windows), np.int32)
        width = manifest.output_size
        output_rows = max(manifest.geometry.most_rows(step_tokens, max_sequences), max_sequences)
        token_count = min(manifest.vocabulary.token_count, width)
        self._logits = DeviceLogits(device, cubins, width, token_count, max_sequences, output_rows)
        addresses = {**self._staging.addresses, OUTPUT_NAME: self._logits.address}
        self._vision = None
        self._hidden_size = manifest.vision.hidden_size if manifest.vision else None
        if manifest.vision:
            self._vision = VisionEngine(platform.trt, device, bundle, manifest.vision)
            self._image_rows = Mirror(device, step_tokens * manifest.vision.hidden_size, np.float32)
            addresses[IMAGE_ROWS_NAME] = self._image_rows.address
        self._adapters = manifest.lora and DeviceAdapters(device, bundle, manifest.lora, options.adapters)
        if self._adapters:
            addresses.update(self._adapters.addresses)
        self._plan = self._load_plan(bundle, platform, addresses)
        if self._communicator:
            self._plan.launchers[ALL_REDUCE_PLUGIN_NAME] = self._communicator
        if self._geometry.state_sizes:
            most_tokens = max(step_tokens, max_sequences)
            self._plan.launchers[DELTA_NET_PLUGIN_NAME] = DeltaNets(device, cubins, most_tokens)

        # TensorRT allocates on a context's first run, so each runs once before free memory is measured.
        self._staging.upload_empty()
        self._eager_contexts = [
            self._warm_context(min(profile.most, step_tokens), is_captured=False)
            for profile in PROFILES[: profile_for(step_tokens) + 1]
        ]
        self._graph_keys = GraphKeys(self.capacity, platform.gpu.cuda_version)
        # One context each: changing a context's shapes invalidates a graph captured from it.
        buckets = [] if options.enforce_eager else self._graph_keys.buckets
        contexts = {tokens: self._warm_context(tokens, is_captured=True) for tokens in buckets}
        self._plan.save_jit_cache()

        make_pools = partial(Pools, device, cubins, manifest.geometry, self.cache_dtype, self._staging)
        graph_bytes = self._measure_graphs(contexts, make_pools) if contexts else None
        free, total = device.free_and_total_bytes()
        free -= graph_bytes or 0
        self.capacity = sizing.with_pools(
            self.capacity, manifest.geometry, self.cache_dtype, options, free_at_start - free, free, total
        )
        self.pools = make_pools(self.capacity)
        self._warm_kernels()
        self._graphs = {} if graph_bytes is None else self._capture(contexts, self.pools)
        device.synchronize()
        self.memory_bytes = free_at_start - device.free_and_total_bytes()[0]

    def _measure_graphs(
        self, contexts: dict[int, int], make_pools: Callable[[Capacity], Pools]
    ) -> int | None:
        """The memory that they will take, which can be gigabytes. None if they cannot be captured.

        A graph holds the pools' addresses, so these are made for the smallest pools, and thrown away.
        """
        with self.device.temporarily():
            if not self._capture(
                contexts, make_pools(replace(self.capacity, num_blocks=1, num_state_slots=1))
            ):
                return None
            free_beside_graphs, _ = self.device.free_and_total_bytes()
        # What the driver keeps of them for later graphs is missing from free memory already.
        return max(0, self.device.free_and_total_bytes()[0] - free_beside_graphs)

    def _load_plan(self, bundle: Bundle, platform: Platform, addresses: dict[str, int]) -> LoadedPlan:
        plan = LoadedPlan(platform.trt, self.device, bundle, addresses)
        if bundle.has(EXPERTS):
            step_tokens = self.capacity.max_num_batched_tokens
            plan.launchers[EXPERTS_PLUGIN_NAME] = load_experts(self.device, bundle, step_tokens)
        return plan

    def _set_shapes(self, context: int, tokens: int, sequences: int, rows: int) -> None:
        shapes = input_shapes(tokens, sequences, self._staging.table_width, rows)
        if self._geometry.state_sizes:
            shapes[STATE_SLOTS_NAME] = sequences, 2
        if self._adapters:
            shapes[ADAPTER_IDS_NAME] = (tokens,)
        if self._hidden_size:
            shapes[IMAGE_ROWS_NAME] = tokens, self._hidden_size
        self._plan.set_shapes(context, shapes)

    def _warm_context(self, tokens: int, is_captured: bool) -> int:
        context = self._plan.add_context(profile_for(tokens), is_captured)
        sequences = min(tokens, self.capacity.max_num_seqs)
        self._set_shapes(context, tokens, sequences, self._geometry.most_rows(tokens, sequences))
        self._plan.enqueue(context, None)
        self.device.synchronize()
        return context

    def _warm_kernels(self) -> None:
        """Launches each of ours once, on an empty step: a first launch is slow."""
        context = self._eager_contexts[0]
        self._set_shapes(context, tokens=1, sequences=1, rows=1)
        self._plan.enqueue(context, self.pools.for_step(sequences=1, has_prompts=True))
        self._copies.send(np.zeros(2, np.int32))
        self.pools.kv.copy_blocks(self._copies.address, 1, self.device.stream)
        self._logits.feed(self._staging.addresses["token_ids"], 1)
        self._logits.draw(Draws(np.array([Draw()], DRAW)))()

    def _capture(self, contexts: dict[int, int], pools: Pools) -> dict[GraphKey, int]:
        """Every graph on every rank, or none at all: NCCL cannot pair a replay with a plain launch."""
        graphs = {}
        try:
            for key in self._graph_keys.all():
                attention = pools.for_step(key.sequences, key.has_prompts)
                graphs[key] = self._plan.capture(contexts[key.tokens], attention)
        except GpuError as error:
            if not self.device.is_sound():
                raise
            logger.warning("CUDA graphs cannot be used, so short steps will be slower. %s", error)
            graphs = {}
        return graphs if all(self._ranks.exchange(bool(graphs))) else {}
