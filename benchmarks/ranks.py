"""Output tokens per second of several ranks on the CPU beside one, with the same threads in all. They take turns.

    python benchmarks/ranks.py BUNDLE SPLIT_BUNDLE [--threads 2]

Both are exports of one checkpoint, the second with --tensor-parallel-size.
"""

import argparse

from servers import enginebox_command, started
from throughput import WORKLOADS, median_rates, through


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("split_bundle")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["single", "batch"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    with (
        started(enginebox_command(arguments.bundle, "--threads", arguments.threads)) as whole,
        started(enginebox_command(arguments.split_bundle, "--threads", arguments.threads)) as split,
    ):
        contestants = {"One rank": through(whole), "Several ranks": through(split)}
        print(f"| Workload | {' | '.join(contestants)} | Ratio |")
        for name in arguments.workloads:
            one, several = median_rates(contestants, WORKLOADS[name], arguments.rounds)
            print(f"| {name} | {one:.1f} | {several:.1f} | {several / one:.2f} |", flush=True)


if __name__ == "__main__":
    main()
