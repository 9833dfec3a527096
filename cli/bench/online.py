"""Loads a server with streamed requests, and times their chunks."""

from __future__ import annotations

import math
import queue
import random
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field

from ...runtime.errors import EngineboxError
from ...runtime.util.progress import progress_bar
from ..api_client import ApiClient, Json
from .results import Run

_BUSY_SHARE_OF_A_CORE = 0.8


@dataclass(frozen=True)
class Workload:
    client: ApiClient
    model: str
    chat: bool
    output_len: int
    n: int
    temperature: float
    ignore_eos: bool

    def request(self, prompt: str) -> tuple[str, Json]:
        body = {
            "model": self.model,
            "max_tokens": self.output_len,
            "n": self.n,
            "temperature": self.temperature,
            "stream_options": {"include_usage": True},
        }
        if self.ignore_eos:
            body["ignore_eos"] = True
        if self.chat:
            return "/chat/completions", {**body, "messages": [{"role": "user", "content": prompt}]}
        return "/completions", {**body, "prompt": prompt}


@dataclass
class Timing:
    start: float
    end: float = 0.0
    arrivals: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    """For each choice's index, the times at which its chunks of output arrived."""
    usage: Json | None = None


def send(workload: Workload, prompt: str, start: float) -> Timing:
    timing = Timing(start)
    for chunk in workload.client.stream(*workload.request(prompt)):
        now = time.perf_counter()
        timing.usage = chunk.get("usage") or timing.usage
        for choice in chunk["choices"]:
            if _has_output(choice):
                timing.arrivals[choice.get("index", 0)].append(now)
    timing.end = time.perf_counter()
    return timing


def _has_output(choice: Json) -> bool:
    """Servers send the role before they have computed anything, so that chunk must not count as a token."""
    delta = choice.get("delta") or {}
    return bool(choice.get("text")) or any(value for name, value in delta.items() if name != "role")


def measure(
    workload: Workload, prompts: list[str], concurrency: int, rate: float | None, generator: random.Random
) -> Run:
    """With a `rate`, arrivals are Poisson, and a request's time includes any wait for a free client thread."""
    waiting: queue.SimpleQueue[tuple[str, float | None]] = queue.SimpleQueue()
    outcomes: queue.SimpleQueue[Timing | Exception] = queue.SimpleQueue()
    began, cpu_began = time.perf_counter(), time.process_time()
    arrival = began
    for prompt in prompts:
        waiting.put((prompt, arrival if rate else None))
        arrival += generator.expovariate(rate) if rate else 0

    def work() -> None:
        while True:
            try:
                prompt, due = waiting.get_nowait()
            except queue.Empty:
                return
            start = due or time.perf_counter()
            time.sleep(max(0, start - time.perf_counter()))
            try:
                outcomes.put(send(workload, prompt, start))
            except Exception as error:
                outcomes.put(error)

    # Daemon threads, so that Ctrl-C does not wait for the replies.
    for _ in range(min(concurrency, len(prompts))):
        threading.Thread(target=work, daemon=True).start()

    run = Run(concurrency)
    with progress_bar(f"Concurrency {concurrency}", len(prompts), unit="request") as bar:
        for _ in prompts:
            outcome = outcomes.get()
            if isinstance(outcome, Timing):
                record(run, outcome)
            elif isinstance(outcome, EngineboxError):
                run.errors[str(outcome)] += 1
            else:
                raise outcome
            bar.update()
    run.seconds = time.perf_counter() - began

    if run.seconds > 1 and time.process_time() - cpu_began > _BUSY_SHARE_OF_A_CORE * run.seconds:
        run.warnings.append("this client kept a whole core busy, so the server may be faster than it looks.")
    asked = run.completed * workload.n * workload.output_len
    if workload.ignore_eos and run.output_tokens < asked:
        run.warnings.append(f"{asked} output tokens were asked for, and {run.output_tokens} were counted.")
    return run


def record(run: Run, timing: Timing) -> None:
    choices = list(timing.arrivals.values())
    usage = timing.usage or {}
    output_tokens = usage.get("completion_tokens", sum(map(len, choices)))
    if not usage and not run.warnings:
        run.warnings.append("the server reports no usage, so a chunk counts as a token and a prompt as none.")
    run.completed += 1
    run.input_tokens += usage.get("prompt_tokens", 0)
    run.output_tokens += output_tokens

    run.latencies["whole"].append(timing.end - timing.start)
    if not choices:
        return
    first = min(arrivals[0] for arrivals in choices)
    run.latencies["first_token"].append(first - timing.start)
    for arrivals in choices:
        run.latencies["inter_token"] += [later - earlier for earlier, later in zip(arrivals, arrivals[1:])]
    later_tokens = math.ceil(output_tokens / len(choices)) - 1
    if later_tokens > 0:
        run.latencies["per_token"].append((timing.end - first) / later_tokens)
