"""What LoRA adapters cost: output tokens per second as a ratio to those of a bundle with no room for them.

    enginebox export MODEL -o PLAIN
    enginebox export MODEL -o ROOMY --enable-lora --max-loras 2
    python benchmarks/lora.py PLAIN ROOMY

ROOMY is served with two random adapters of rank 16, which change every linear layer. The servers take turns on the
same requests.
"""

import argparse
import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from servers import Server, enginebox_command, random_ids, started
from side_by_side import rates_in_turns
from throughput import WORKLOADS, Contestant, Job, through

from enginebox.runtime.bundle.adapter_sites import AdapterSites
from enginebox.runtime.bundle.bundle import ADAPTER_SITES, Bundle

RANK = 16
ADAPTERS = ("first", "second")


def save_random_adapter(folder: Path, bundle: str) -> None:
    random, tensors = np.random.default_rng(), {}
    for module, (outputs, inputs) in AdapterSites.read(
        Bundle.read(bundle).file(ADAPTER_SITES)
    ).shapes.items():
        for name, shape in (("lora_A", (RANK, inputs)), ("lora_B", (outputs, RANK))):
            tensors[f"{module}.{name}.weight"] = random.normal(0, 0.01, shape).astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK}))


def with_adapters(server: Server) -> Contestant:
    """The requests take the adapters in turn."""

    def run(jobs: list[Job], clients: int) -> None:
        with ThreadPoolExecutor(clients) as pool:
            models = ADAPTERS * len(jobs)
            list(pool.map(lambda job, model: server.complete(*job, model=model), jobs, models))

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("plain")
    parser.add_argument("roomy")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["single", "batch"])
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        for name in ADAPTERS:
            save_random_adapter(Path(scratch, name), arguments.roomy)
        flags = ["--enable-lora", "--lora-modules", *(f"{name}={scratch}/{name}" for name in ADAPTERS)]
        with (
            started(enginebox_command(arguments.plain)) as plain,
            started(enginebox_command(arguments.roomy, *flags)) as roomy,
        ):
            cases = {"no adapter": through(roomy), "adapters": with_adapters(roomy)}
            for contestant in (through(plain), *cases.values()):
                contestant([(random_ids(32), 8)], 1)
            print("| Workload | Requests use | With room | Without | Median ratio | Lowest | Highest |")
            for name in arguments.workloads:
                for case, contestant in cases.items():
                    rates = rates_in_turns(contestant, through(plain), WORKLOADS[name], arguments.rounds)
                    ratios = np.divide(*rates)
                    cells = [name, case, *(f"{statistics.median(each):.1f}" for each in rates)]
                    cells += [f"{summary(ratios):.2f}" for summary in (statistics.median, min, max)]
                    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
