"""Times a whole model through our engine, graphs, attention and sampler, with no TensorRT. gpu_check.py runs this.

The model has Llama-3-8B's shapes and random weights, and torch does its matrix products. All times are the
device's own, from events on the stream before and after each piece of work that the engine queues.
"""

import contextlib
import itertools
import random
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from gpu_timings import LLAMA_3_8B, copy_bandwidth, timer_for
from torch_decoder import Shapes, TorchDecoder, TorchOnDoubles, TorchOnGpu

from enginebox.runtime.backends.tensorrt import sizing
from enginebox.runtime.backends.tensorrt.backend import TensorRtBackend
from enginebox.runtime.bundle.bundle import KERNELS, Bundle
from enginebox.runtime.bundle.manifest import (
    BLOCK_SIZE,
    EngineInfo,
    GenerationDefaults,
    Geometry,
    Manifest,
    Source,
    Vocabulary,
)
from enginebox.runtime.engine.engine import Engine
from enginebox.runtime.frontend.admission import Admission
from enginebox.runtime.options import EngineOptions
from enginebox.runtime.protocol import Abort, Failed
from enginebox.runtime.sampling.params import SamplingParams
from enginebox.trt_plugins.compiler import write_kernels
from enginebox.trt_plugins.profiles import MAX_SEQUENCES, MAX_TOKENS

from support.kernels import Case

_POSITIONS = 8192
_QWEN_DEFAULTS = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
_PENALTIES = _QWEN_DEFAULTS | {"frequency_penalty": 0.1}


@dataclass(frozen=True)
class Workload:
    name: str
    sequences: int
    prompt_tokens: int
    steps: int
    fields: dict


WORKLOADS = [
    Workload("greedy", 1, 128, 200, {"temperature": 0}),
    Workload("penalties", 1, 128, 200, _PENALTIES),
    Workload("penalties", 32, 512, 100, _PENALTIES),
    Workload("penalties", 256, 512, 100, _PENALTIES),
    Workload("penalties, top logprobs", 256, 512, 100, _PENALTIES | {"logprobs": 5}),
]


class TimedBackend(TensorRtBackend):
    """`marks` pairs an event with the name of what the device does from then on."""

    def __init__(self, bundle, options, gpu, shapes, bridge_class):
        self._shapes, self._bridge_class = shapes, bridge_class
        self.marks = []
        super().__init__(bundle, options, SimpleNamespace(gpu=gpu, trt=torch))

    def _load_plan(self, bundle, platform, addresses):
        self.bridge = self._bridge_class(self.device)
        arch = platform.gpu.arch
        self.decoder = TorchDecoder(self.device, self.bridge, arch, self._shapes, self.capacity, addresses)
        return self.decoder

    def run(self, step):
        self.last_step = step
        with self._marked("model"):
            logits = super().run(step)

        def draw(draws):
            with self._marked("sampler"):
                return logits.draw(draws)

        return SimpleNamespace(draw=draw)

    @contextlib.contextmanager
    def _marked(self, name):
        self.marks.append((name, self.bridge.mark()))
        yield
        self.marks.append(("idle", self.bridge.mark()))


def _bundle(shapes, gpu_arch, folder):
    case = shapes.attention
    folder.mkdir()
    write_kernels(case.shape, gpu_arch, folder / KERNELS, [case.dtype])
    manifest = Manifest(
        target="tensorrt",
        dtype=case.dtype,
        source=Source("random weights", None, "llama"),
        geometry=Geometry(
            shapes.layers, case.heads, case.kv_heads, case.head_dim, shapes.vocabulary, _POSITIONS
        ),
        vocabulary=Vocabulary(shapes.vocabulary, 1, {}),
        generation=GenerationDefaults([]),
        engine=EngineInfo("none", gpu_arch, "none", MAX_TOKENS, MAX_SEQUENCES),
        tools={},
    )
    return Bundle(folder, manifest)


def _step(engine):
    failures = [event.message for event in engine.step() if isinstance(event, Failed)]
    assert not failures, failures


def measure(backend, bundle, options, workload):
    """Seconds a decode step, by what the device did in them, and the tokens of context that a step read."""
    engine, admission = Engine(backend, bundle, options), Admission(bundle.manifest, backend.capacity, seed=0)
    # Room for the first sequences to decode while the last prompts are still computed.
    params = SamplingParams(max_tokens=workload.steps + workload.sequences + 2, **workload.fields)
    ids = range(bundle.manifest.vocabulary.token_count)
    jobs = [
        admission.admit(random.choices(ids, k=workload.prompt_tokens), params)
        for _ in range(workload.sequences)
    ]
    for job in jobs:
        engine.add(job)
    _step(engine)
    while not len(backend.last_step.token_ids) == len(backend.last_step.context_lens) == len(jobs):
        _step(engine)

    del backend.marks[:-1]
    context_tokens = 0
    for _ in range(workload.steps):
        _step(engine)
        assert len(backend.last_step.token_ids) == len(jobs), "the batch did not stay full"
        context_tokens += int(backend.last_step.context_lens.sum())
    backend.device.synchronize()
    seconds = Counter()
    for (name, start), (_, end) in itertools.pairwise(backend.marks):
        seconds[name] += backend.bridge.seconds_between(start, end) / workload.steps
    for job in jobs:
        engine.abort(Abort(job.id))
    _step(engine)
    return seconds, context_tokens / workload.steps


def print_model_timings(gpu, folder, dry_run):
    shapes = Shapes(LLAMA_3_8B, layers=32, hidden=4096, intermediate=14336, vocabulary=128_256)
    workloads, options, bridge_class = WORKLOADS, EngineOptions(), TorchOnGpu
    if dry_run:
        shapes = Shapes(Case("bfloat16", 6, 2, 64, rotary_dim=64), 1, 64, 96, 200)
        workloads, bridge_class = [Workload("penalties", 2, 3, 2, _PENALTIES)], TorchOnDoubles
        options = EngineOptions(max_num_seqs=2, max_num_batched_tokens=8, kv_cache_tokens=64)

    bandwidth = copy_bandwidth(timer_for(dry_run))
    torch.cuda.empty_cache()  # the KV pool takes what is free
    bundle = _bundle(shapes, gpu.arch, folder)
    token_bytes = sizing.token_bytes(bundle.manifest.geometry, shapes.attention.dtype)
    print(f"\nCopy bandwidth: {bandwidth / 1e9:.0f} GB/s, reads and writes together")
    print("\n| Sequences | Sampling | Step, ms | Tokens/s | Of copy bandwidth | Sampler | GPU idle |")
    print("|---|---|---|---|---|---|---|")
    with contextlib.closing(TimedBackend(bundle, options, gpu, shapes, bridge_class)) as backend:
        for workload in workloads:
            longest = workload.prompt_tokens + workload.steps + workload.sequences + BLOCK_SIZE
            if workload.sequences * longest > backend.capacity.num_blocks * BLOCK_SIZE:
                print(f"| {workload.sequences} | {workload.name} | NOT RUN: the GPU's memory is too small |")
                continue
            seconds, context_tokens = measure(backend, bundle, options, workload)
            step = seconds.total()
            traffic = backend.decoder.bytes_read_by_a_step + context_tokens * token_bytes
            print(
                f"| {workload.sequences} | {workload.name} | {1000 * step:.2f} | {workload.sequences / step:.0f} "
                f"| {traffic / step / bandwidth:.0%} | {seconds['sampler'] / step:.1%} "
                f"| {seconds['idle'] / step:.1%} |",
                flush=True,
            )
