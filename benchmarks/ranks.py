"""Output tokens per second of several ranks on the CPU beside one, with the same threads in all. They take turns.

    python benchmarks/ranks.py BUNDLE SPLIT_BUNDLE [--threads 2]

Both are exports of one checkpoint, the second with --tensor-parallel-size.
"""

import argparse
import statistics

from servers import enginebox_command, ratios_text, started
from throughput import WORKLOADS, rates_in_rounds, through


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
            one, several = rates_in_rounds(contestants, WORKLOADS[name], arguments.rounds).values()
            medians = f"{statistics.median(one):.1f} | {statistics.median(several):.1f}"
            print(f"| {name} | {medians} | {ratios_text(several, one)} |", flush=True)


if __name__ == "__main__":
    main()
