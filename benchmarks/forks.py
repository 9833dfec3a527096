"""Beam search and several choices on a 512-token prompt, over HTTP, beside transformers in this process.

python benchmarks/forks.py BUNDLE CHECKPOINT
"""

import argparse
import statistics
import time

import torch
import transformers
from servers import enginebox_command, random_ids, started

ROUNDS = 3
PROMPT_TOKENS = 512
NEW_TOKENS = 32
# Ours, then the same for transformers.
CASES = {
    "beam width 4": ({"n": 4, "use_beam_search": True}, {"num_beams": 4, "num_return_sequences": 4}),
    "n = 8": ({"n": 8, "temperature": 1}, {"do_sample": True, "top_k": 0, "num_return_sequences": 8}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("checkpoint")
    arguments = parser.parse_args()
    # float32 is its fastest type on processors without bfloat16 arithmetic.
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.checkpoint, dtype=torch.float32)

    print("| Case | enginebox | transformers | Ratio |")
    with started(enginebox_command(arguments.bundle)) as server:
        for name, (fields, options) in CASES.items():
            rounds = []
            for _ in range(ROUNDS):
                prompt = random_ids(PROMPT_TOKENS)
                begun = time.perf_counter()
                server.complete(prompt, NEW_TOKENS, **fields)
                between = time.perf_counter()
                model.generate(
                    torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, **options
                )
                rounds.append((between - begun, time.perf_counter() - between))
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {name} | {ours:.2f} s | {theirs:.2f} s | {theirs / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
