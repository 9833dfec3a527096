"""Into how many tasks each operator divides its work, for one layer of Llama-3-8B and its LM head.

    python benchmarks/task_counts.py [--threads 32]

A thread with no task is idle, so this shows on a small machine how much of a large one a step could use.
It compiles its own copy of the operators, which prints the size of each parallel loop.
"""

import argparse
import dataclasses
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from enginebox.export import export
from enginebox.runtime.backends.cpu import library, session
from enginebox.runtime.backends.cpu.backend import CpuBackend
from enginebox.runtime.backends.step import Step, step_over
from enginebox.runtime.bundle.bundle import Bundle
from enginebox.runtime.options import EngineOptions

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
VOCABULARY, POSITIONS = 128256, 8192
# A step's new tokens, and its context.
CASES = ((1, 512), (1, 2048), (1, 8192), (8, 8192), (512, 512), (512, 8192))
# A product has a loop that rounds its rows and one that multiplies. Attention first writes the cache.
PRODUCTS = ("Q, K and V", "Attention's output", "Gate and up", "Down", "LM head")


def write_bundle(folder: Path) -> Bundle:
    config = transformers.LlamaConfig(
        **LLAMA_3_8B, num_hidden_layers=1, vocab_size=VOCABULARY, max_position_embeddings=POSITIONS
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    return Bundle.read(export(folder, folder / "bundle"))


def use_counting_operators(folder: Path) -> None:
    sources = Path(library.__file__).with_name("ops")
    built = folder / "operators.so"
    flags = [
        "-std=c++17",
        "-O1",
        "-march=native",
        "-shared",
        "-fPIC",
        "-w",
        "-DPRINT_TASK_COUNTS",
        f"-I{sources}",
    ]
    subprocess.run(["g++", *flags, *sources.rglob("*.cc"), "-o", built], check=True)
    library.library_path = session.library_path = lambda instruction_set: built


def loops_of(backend: CpuBackend, step: Step) -> list[tuple[int, str]]:
    """Each parallel loop's tasks, and the C++ function that ran it."""
    with tempfile.TemporaryFile("w+") as printed:
        standard_output = os.dup(1)
        os.dup2(printed.fileno(), 1)
        try:
            backend.run(step)
        finally:
            os.dup2(standard_output, 1)
        printed.seek(0)
        return [(int(line.split()[0]), line) for line in printed]


def cells_of(loops: list[tuple[int, str]]) -> list[str]:
    _, attention, *merges = [count for count, function in loops if "Attention" in function]
    products = [count for count, function in loops if "Linear" in function][1::2]
    return [" + ".join(map(str, filter(None, [attention, *merges]))), *map(str, products)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=32)
    threads = parser.parse_args().threads
    with tempfile.TemporaryDirectory() as folder:
        bundle = write_bundle(Path(folder))
        use_counting_operators(Path(folder))
        backend = CpuBackend(bundle, EngineOptions(threads=threads, kv_cache_dtype="int16"))
        print(f"| New tokens | Context | Attention + merging | {' | '.join(PRODUCTS)} |", flush=True)
        for tokens, context in CASES:
            step = step_over([1] * context, context - tokens, context)
            step = dataclasses.replace(step, logit_rows=np.array([tokens - 1], np.int32))
            print(f"| {tokens} | {context} | {' | '.join(cells_of(loops_of(backend, step)))} |", flush=True)


if __name__ == "__main__":
    main()
