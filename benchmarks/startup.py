"""Seconds from process start to the first token beside llama-server, and then enginebox's resident memory.

python benchmarks/startup.py BUNDLE --llama-server PROGRAM --gguf FILE
"""

import argparse
import re
import statistics
from pathlib import Path

from servers import enginebox_command, llama_command, random_ids, ratios_text, started

ROUNDS = 15


def megabytes_beside_weights(pid: int, bundle: str) -> tuple[float, float]:
    """Of a process and its children: resident, and with shared pages counted once."""
    resident = proportional = -sum(file.stat().st_size for file in Path(bundle).glob("*.weights")) // 1024
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    for each in (pid, *children):
        totals = Path(f"/proc/{each}/smaps_rollup").read_text()
        resident += int(re.search(r"\nRss: +(\d+)", totals)[1])
        proportional += int(re.search(r"\nPss: +(\d+)", totals)[1])
    return resident * 1024 / 1e6, proportional * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--gguf", required=True)
    arguments = parser.parse_args()

    commands = [enginebox_command(arguments.bundle), llama_command(arguments.llama_server, arguments.gguf)]
    seconds: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for command, taken in zip(commands, seconds, strict=True):
            with started(command) as server:
                taken.append(server.seconds_to_first_token)
    ours, theirs = map(statistics.median, seconds)
    print(f"First token: enginebox {ours:.2f} s, llama-server {theirs:.2f} s, ratio {ratios_text(*seconds)}")

    with started(commands[0]) as server:
        server.complete(random_ids(512), 64)
        resident, proportional = megabytes_beside_weights(server.process.pid, arguments.bundle)
    print(f"Beside the weights, with 576 tokens of KV: RSS {resident:.0f} MB, PSS {proportional:.0f} MB")


if __name__ == "__main__":
    main()
