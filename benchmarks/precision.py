"""How far the CPU backend's logits are from those of transformers in float32.

    python benchmarks/precision.py [MODEL]

The text is 512 tokens of the language reference that ships with Python (pydoc_data).
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

from enginebox.export import export
from enginebox.export.verify.compare import bundle_logits, compare
from enginebox.runtime.bundle.bundle import Bundle

TOKENS = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    token_ids = transformers.AutoTokenizer.from_pretrained(model).encode(topics["types"])[:TOKENS]

    logits = {}
    for dtype in ("float32", "float16", "bfloat16"):
        reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        with torch.inference_mode():
            logits[f"transformers in {dtype}"] = (
                reference(torch.tensor([token_ids])).logits[0].float().numpy()
            )
    for dtype in ("auto", "float32"):
        with tempfile.TemporaryDirectory() as folder:
            bundle = Bundle.read(export(model, Path(folder, "bundle"), target="cpu", dtype=dtype))
            logits[f"enginebox with `--dtype {dtype}`"] = bundle_logits(bundle, token_ids)

    expected = logits.pop("transformers in float32")
    print("| | Same top token | Mean KL divergence |")
    for name, actual in logits.items():
        agreement = compare(expected, actual)
        print(f"| {name} | {agreement.top_tokens:.1%} | {agreement.divergence:.1e} |")


if __name__ == "__main__":
    main()
