"""Output tokens per second beside llama.cpp and OpenVINO GenAI, which take turns with enginebox.

    python benchmarks/throughput.py BUNDLE [--llama-server PROGRAM --gguf FILE] [--openvino FOLDER]
        [--release PYTHON BUNDLE]

enginebox and llama.cpp are timed over HTTP. OpenVINO runs in this process, so use a Python that has it.
--release adds another install of enginebox, such as the last release, with a bundle that it exported.
"""

import argparse
import contextlib
import random
import statistics
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from servers import (
    Server,
    command_of_install,
    enginebox_command,
    llama_command,
    random_ids,
    ratios_text,
    started,
)

Job = tuple[list[int], int]
Contestant = Callable[[list[Job], int], None]


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    prompt_tokens: range
    output_tokens: range
    shared_tokens: int = 0

    def jobs(self) -> list[Job]:
        sizes = random.Random(0)
        shared = random_ids(self.shared_tokens)
        return [
            (shared + random_ids(sizes.choice(self.prompt_tokens)), sizes.choice(self.output_tokens))
            for _ in range(self.requests)
        ]


WORKLOADS = {
    "single": Workload(1, 2, range(32, 33), range(128, 129)),
    "batch": Workload(16, 32, range(16, 113), range(32, 97)),
    "prefix": Workload(8, 16, range(16, 49), range(32, 33), shared_tokens=512),
    "long": Workload(1, 1, range(2048, 2049), range(64, 65)),
    "deep": Workload(1, 1, range(7680, 7681), range(256, 257)),
}


def through(server: Server) -> Contestant:
    def run(jobs: list[Job], clients: int) -> None:
        with ThreadPoolExecutor(clients) as pool:
            for answer in [pool.submit(server.complete, *job) for job in jobs]:
                answer.result()

    return run


class OpenVino:
    def __init__(self, folder: str) -> None:
        import openvino_genai

        self._genai = openvino_genai
        settings = openvino_genai.SchedulerConfig()
        settings.cache_size = 1  # GB
        settings.enable_prefix_caching = True
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(folder, settings, "CPU")
        self._submitted = 0

    def __call__(self, jobs: list[Job], clients: int) -> None:
        queue = deque(jobs)
        running = []
        while queue or running:
            running += [
                self._submit(*queue.popleft()) for _ in range(min(len(queue), clients - len(running)))
            ]
            self._pipeline.step()
            running = [one for one in running if one.get_status() == self._genai.GenerationStatus.RUNNING]

    def _submit(self, prompt: list[int], tokens: int) -> object:
        import numpy
        import openvino

        self._submitted += 1
        settings = self._genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
        return self._pipeline.add_request(self._submitted, openvino.Tensor(numpy.array([prompt])), settings)


def rate_of(contestant: Contestant, jobs: list[Job], clients: int) -> float:
    begun = time.perf_counter()
    contestant(jobs, clients)
    return sum(tokens for _, tokens in jobs) / (time.perf_counter() - begun)


def rates_in_rounds(
    contestants: dict[str, Contestant], workload: Workload, rounds: int
) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        jobs = workload.jobs()
        for name, contestant in contestants.items():
            rates[name].append(rate_of(contestant, jobs, workload.clients))
    return rates


def table_row(name: str, rates: dict[str, list[float]]) -> str:
    peers = [rates[peer] for peer in ("llama.cpp", "OpenVINO") if peer in rates]
    cells = [name, *(f"{statistics.median(each):.3g}" for each in rates.values())]
    cells.append(ratios_text(rates["enginebox"], max(peers, key=statistics.median)))
    if "release" in rates:
        cells.append(ratios_text(rates["enginebox"], rates["release"]))
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--llama-server")
    parser.add_argument("--gguf")
    parser.add_argument("--openvino")
    parser.add_argument("--release", nargs=2, metavar=("PYTHON", "BUNDLE"))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if bool(arguments.llama_server) != bool(arguments.gguf) or not (arguments.gguf or arguments.openvino):
        parser.error("name a peer: --llama-server with --gguf, or --openvino")

    with contextlib.ExitStack() as stack:
        contestants = {
            "enginebox": through(stack.enter_context(started(enginebox_command(arguments.bundle))))
        }
        if arguments.release:
            contestants["release"] = through(
                stack.enter_context(started(command_of_install(*arguments.release)))
            )
        if arguments.gguf:
            command = llama_command(arguments.llama_server, arguments.gguf)
            contestants["llama.cpp"] = through(stack.enter_context(started(command)))
        if arguments.openvino:
            contestants["OpenVINO"] = OpenVino(arguments.openvino)
        for contestant in contestants.values():
            contestant([(random_ids(32), 8)], 1)

        to_release = " To the release |" if arguments.release else ""
        print(f"| Workload | {' | '.join(contestants)} | Ratio to the best peer |{to_release}")
        for name in arguments.workloads:
            print(
                table_row(name, rates_in_rounds(contestants, WORKLOADS[name], arguments.rounds)), flush=True
            )


if __name__ == "__main__":
    main()
