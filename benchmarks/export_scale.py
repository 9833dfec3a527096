"""How export's CPU time and peak memory grow with a checkpoint's size.

    python benchmarks/export_scale.py [--gigabytes 2 10] [--folder DIR]

Each checkpoint is a bfloat16 Llama of random weights, in one file. DIR needs room for twice the largest.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import tokenizers

HIDDEN, MLP, KV_SIZE, HEAD_DIM, VOCABULARY = 4096, 14336, 1024, 128, 32000  # Mistral 7B's
TABLES = {
    "model.embed_tokens": (VOCABULARY, HIDDEN),
    "model.norm": (HIDDEN,),
    "lm_head": (VOCABULARY, HIDDEN),
}
LAYER = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KV_SIZE, HIDDEN),
    "self_attn.v_proj": (KV_SIZE, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (MLP, HIDDEN),
    "mlp.up_proj": (MLP, HIDDEN),
    "mlp.down_proj": (HIDDEN, MLP),
}

Shapes = dict[str, tuple[int, ...]]


def byte_sizes(shapes: Shapes) -> list[int]:
    return [2 * math.prod(shape) for shape in shapes.values()]


def write_weights(file: Path, shapes: Shapes) -> None:
    """Block by block, since a child's peak memory starts from that of this process."""
    header, size = {}, 0
    for (name, shape), length in zip(shapes.items(), byte_sizes(shapes), strict=True):
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size + length]}
        size += length
    table = json.dumps(header).encode()
    block = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16).tobytes()
    with file.open("wb") as opened:
        opened.write(len(table).to_bytes(8, "little") + table)
        for start in range(0, size, len(block)):
            opened.write(block[: size - start])


def write_checkpoint(folder: Path, gigabytes: float) -> Shapes:
    layers = max(1, round((gigabytes * 1e9 - sum(byte_sizes(TABLES))) / sum(byte_sizes(LAYER))))
    shapes = TABLES | {
        f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in LAYER.items()
    }
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": layers,
        "num_attention_heads": HIDDEN // HEAD_DIM,
        "num_key_value_heads": KV_SIZE // HEAD_DIM,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([__doc__], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_weights(folder / "model.safetensors", shapes)
    return shapes


def measure_export(checkpoint: Path, options: list[str]) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of CPU, and the peak of resident memory in bytes."""
    command = [sys.executable, "-m", "enginebox.cli", "export", checkpoint, "-o", checkpoint / "bundle"]
    started = time.perf_counter()
    process = subprocess.Popen([*command, "--target", "cpu", *options])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The export failed.")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[2, 10])
    parser.add_argument("--folder")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    arguments = parser.parse_args()
    options = ["--quantize", arguments.quantize] if arguments.quantize else []

    rows = []
    for gigabytes in arguments.gigabytes:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            sizes = byte_sizes(write_checkpoint(Path(folder), gigabytes))
            wall, cpu, peak = measure_export(Path(folder), options)
        size, limit = sum(sizes) / 1e9, 1 + 3 * max(sizes) / 1e9
        rows.append(
            f"| {size:.1f} GB | {wall:.1f} s | {cpu:.1f} s | {cpu / size:.1f} s "
            f"| {peak / 1e9:.2f} GB | {limit:.2f} GB |"
        )
    print("| Checkpoint | Wall time | CPU time | CPU time per GB | Peak memory | 1 GB + 3 largest tensors |")
    print("|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
