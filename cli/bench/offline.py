"""Times whole batches through the Python API, with no HTTP."""

from __future__ import annotations

import dataclasses
import random
import time

from ...runtime import LLM, SamplingParams
from ...runtime.util.progress import progress_bar
from ..models.bundles import runnable_bundle
from ..settings.fields import Settings
from .results import Run


def measure(
    settings: Settings,
    params: SamplingParams,
    input_len: int,
    batch_sizes: list[int],
    iterations: int,
    generator: random.Random,
) -> list[Run]:
    options = settings.engine_options()
    bundle = runnable_bundle(settings)
    token_ids = range(bundle.manifest.vocabulary.token_count)

    def fresh_batch(size: int) -> list[list[int]]:
        return [generator.choices(token_ids, k=input_len) for _ in range(size)]

    runs = []
    with LLM(bundle.path, **dataclasses.asdict(options)) as llm:
        for size in batch_sizes:
            llm.generate(fresh_batch(size), params)  # warms up
            run = Run(size)
            with progress_bar(f"Batches of {size}", iterations, unit="batch") as bar:
                for _ in range(iterations):
                    _time_batch(run, llm, fresh_batch(size), params)
                    bar.update()
            runs.append(run)
    return runs


def _time_batch(run: Run, llm: LLM, prompts: list[list[int]], params: SamplingParams) -> None:
    start = time.perf_counter()
    results = llm.generate(prompts, params)
    seconds = time.perf_counter() - start

    run.seconds += seconds
    run.latencies["whole"].append(seconds)
    run.completed += len(results)
    run.input_tokens += sum(len(result.prompt_token_ids) for result in results)
    run.output_tokens += sum(len(choice.token_ids) for result in results for choice in result.choices)
