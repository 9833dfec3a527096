"""How near a CPU bundle comes to the memory's speed, and how its cost grows with pool, context and clients.

    python benchmarks/scaling.py BUNDLE

It compiles read_bandwidth.cc, and so needs g++.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from servers import Server, enginebox_command, random_ids, started

from enginebox.runtime.bundle.bundle import WEIGHTS
from enginebox.runtime.util.machine import usable_cores

ROUNDS = 3
TOKENS = 64


def timed(server: Server, prompts: list[list[int]], tokens: int) -> float:
    begun = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(lambda prompt: server.complete(prompt, tokens), prompts))
    return time.perf_counter() - begun


def costs(server: Server, context: int, clients: int = 1) -> tuple[float, float]:
    """Seconds for the prompts, and for a decode step after them."""
    prompts = [random_ids(context) for _ in range(clients)]
    prefill = timed(server, prompts, 1)
    # Both of these find their prompts in the prefix cache.
    return prefill, (timed(server, prompts, TOKENS + 1) - timed(server, prompts, 1)) / TOKENS


def bandwidth_share(server: Server, weight_bytes: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source, program = Path(__file__).with_name("read_bandwidth.cc"), Path(scratch) / "read"
        subprocess.run(
            ["g++", "-std=c++17", "-O3", "-march=native", "-pthread", source, "-o", program], check=True
        )
        rounds = []
        for _ in range(ROUNDS):
            available = float(subprocess.check_output([program, str(usable_cores()), str(weight_bytes)]))
            used = weight_bytes * 128 / timed(server, [random_ids(32)], 128)
            rounds.append((used / available, used, available))
    share, used, available = sorted(rounds)[ROUNDS // 2]
    print(f"One stream reads weights at {used / 1e9:.1f} GB/s, {share:.0%} of {available / 1e9:.1f} GB/s.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    bundle = parser.parse_args().bundle
    with (
        started(enginebox_command(bundle, "--kv-cache-tokens", "16000")) as server,
        started(enginebox_command(bundle, "--kv-cache-tokens", "160000")) as roomy,
    ):
        bandwidth_share(server, (Path(bundle) / WEIGHTS).stat().st_size)
        cases = {
            "1 client, 257 tokens": (server, 257),
            "10 times the KV pool": (roomy, 257),
            "10 times the context": (server, 2561),
            "10 times the clients": (server, 257, 10),
        }
        rounds = [[costs(*case) for case in cases.values()] for _ in range(ROUNDS)]
    print("| Case | Prompts | Decode step |")
    for name, measured in zip(cases, zip(*rounds, strict=True), strict=True):
        prefill, step = map(statistics.median, zip(*measured, strict=True))
        print(f"| {name} | {prefill:.2f} s | {step * 1000:.1f} ms |")


if __name__ == "__main__":
    main()
