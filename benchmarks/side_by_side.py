"""Output tokens per second of two installs of enginebox, which take turns on the same requests.

    python benchmarks/side_by_side.py OTHER_PYTHON BUNDLE [BUNDLE...]

OTHER_PYTHON is the interpreter of another install, such as the last release's. This install is the one of the
Python that runs the script. A ratio above 1 means that this one is faster. Name the same Python twice to see the
machine's noise.
"""

import argparse
import statistics
import sys
from pathlib import Path

from servers import command_of_install, random_ids, started
from throughput import WORKLOADS, Contestant, Workload, rate_of, through


def rates_in_turns(
    ours: Contestant, theirs: Contestant, workload: Workload, rounds: int
) -> list[list[float]]:
    """They also take turns at going first, so that a machine that slows down or warms up favours neither."""
    rates: dict[Contestant, list[float]] = {ours: [], theirs: []}
    for index in range(rounds):
        jobs = workload.jobs()
        for contestant in (theirs, ours) if index % 2 else (ours, theirs):
            rates[contestant].append(rate_of(contestant, jobs, workload.clients))
    return list(rates.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other_python")
    parser.add_argument("bundles", nargs="+", metavar="bundle")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--kv-cache-dtype", default="auto")
    arguments = parser.parse_args()
    flags = ["--kv-cache-dtype", arguments.kv_cache_dtype]

    print("| Bundle | Workload | This install | The other | Median ratio | Lowest | Highest |")
    for bundle in arguments.bundles:
        with (
            started(command_of_install(sys.executable, bundle, *flags)) as this,
            started(command_of_install(arguments.other_python, bundle, *flags)) as other,
        ):
            contestants = through(this), through(other)
            for contestant in contestants:
                contestant([(random_ids(32), 8)], 1)
            for name in arguments.workloads:
                ours, theirs = rates_in_turns(*contestants, WORKLOADS[name], arguments.rounds)
                ratios = [one / another for one, another in zip(ours, theirs, strict=True)]
                cells = [Path(bundle).name, name]
                cells += [f"{statistics.median(rates):.1f}" for rates in (ours, theirs)]
                cells += [f"{summary(ratios):.2f}" for summary in (statistics.median, min, max)]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
