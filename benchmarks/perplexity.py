"""What --quantize costs in perplexity, on the CPU target.

    python benchmarks/perplexity.py [MODEL] [--tokens 4096]

The text is the language reference that ships with Python (pydoc_data), so it differs a little between
Python versions. It is scored in separate windows.
"""

import argparse
import hashlib
import math
import platform
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from enginebox.export import export
from enginebox.export.verify.compare import bundle_logits
from enginebox.runtime.bundle.bundle import WEIGHTS, Bundle
from enginebox.runtime.text.tokenizer import Tokenizer

WINDOW = 512


def windows(bundle: Bundle, tokens: int) -> list[list[int]]:
    """Evenly spaced, so that they cover different topics."""
    text = "\n".join(topics[name] for name in sorted(topics))
    token_ids = Tokenizer(bundle).encode(text, add_special_tokens=False)
    starts = np.linspace(0, len(token_ids) - WINDOW, max(1, tokens // WINDOW), dtype=int)
    return [token_ids[start : start + WINDOW] for start in starts]


def perplexity(bundle: Bundle, texts: list[list[int]]) -> float:
    losses = []
    for token_ids in texts:
        logits = bundle_logits(bundle, token_ids)[:-1]
        logits -= logits.max(-1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), token_ids[1:]])
    return math.exp(np.mean(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    arguments = parser.parse_args()

    print("| Weights | Size | Perplexity | Change |\n|---|---|---|---|")
    baseline = None
    for quantize in (None, "int8", "int4"):
        with tempfile.TemporaryDirectory() as folder:
            bundle = Bundle.read(export(arguments.model, Path(folder, "bundle"), quantize=quantize))
            texts = windows(bundle, arguments.tokens)
            score = perplexity(bundle, texts)
            megabytes = (bundle.path / WEIGHTS).stat().st_size / 1e6
        baseline = baseline or score
        name = quantize or bundle.manifest.dtype
        print(f"| {name} | {megabytes:.0f} MB | {score:.3f} | {score / baseline - 1:+.2%} |", flush=True)
    digest = hashlib.sha256(repr(texts).encode()).hexdigest()[:8]
    print(f"\n{len(texts)} windows of {WINDOW} tokens (hash {digest}), Python {platform.python_version()}")


if __name__ == "__main__":
    main()
