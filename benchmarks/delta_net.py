"""One gated delta net of Qwen3.5-9B on the CPU, beside transformers' delta rule.

python benchmarks/delta_net.py [--threads N]

Our time includes the convolution, the gates and the norm, and transformers' does not. The memory bandwidth is that of
negating the states in place.
"""

import argparse
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from enginebox.runtime.backends.cpu.library import supported_instruction_sets

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.delta_net import QWEN3_5_9B, Problem
from support.delta_net_operator import Operator

ROUNDS = 5
# (sequences, new tokens in each)
WORKLOADS = [(1, 1), (32, 1), (8, 4), (1, 512)]
# Each run takes other slots, since in a model the other layers push a state out of the processor's caches.
SLOTS = 128


def seconds(runs):
    """The mean of the runs, in the best round."""
    rounds = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        for run in runs:
            run()
        rounds.append(time.perf_counter() - began)
    return min(rounds) / len(runs)


def peer(net, sequences, new):
    queries, keys = torch.randn(2, sequences, new, net.value_heads, net.key_dim)
    values = torch.randn(sequences, new, net.value_heads, net.value_dim)
    decays, strengths = torch.rand(2, sequences, new, net.value_heads)
    state = torch.randn(sequences, net.value_heads, net.key_dim, net.value_dim)
    by_token = modeling_qwen3_5.torch_recurrent_gated_delta_rule
    rule = by_token if new == 1 else modeling_qwen3_5.torch_chunk_gated_delta_rule
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return partial(rule, queries, keys, values, g=-decays, beta=strengths, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    threads = parser.parse_args().threads
    torch.set_num_threads(threads)
    problem = Problem(QWEN3_5_9B)
    with tempfile.TemporaryDirectory() as folder:
        operator = Operator(Path(folder), supported_instruction_sets()[0], problem, threads, SLOTS)
        pool = torch.from_numpy(operator.pool).normal_(std=0.1)
        print("| Batch | New tokens | enginebox | transformers | Ratio | Of memory bandwidth |")
        print("|---|---|---|---|---|---|")
        for sequences, new in WORKLOADS:
            parts = [problem.sequence(new)] * sequences
            batches = torch.arange(SLOTS if new < 16 else sequences).split(sequences)
            steps = [operator.prepared(parts, [(slot, slot) for slot in batch.tolist()]) for batch in batches]
            ours, theirs = seconds(steps), seconds([peer(problem.net, sequences, new)])
            share = f"{seconds([pool.neg_]) * sequences / SLOTS / ours:.0%}" if new == 1 else ""
            times = f"{ours * 1e3:.2f} ms | {theirs * 1e3:.2f} ms | {theirs / ours:.1f}"
            print(f"| {sequences} | {new} | {times} | {share} |", flush=True)


if __name__ == "__main__":
    main()
