"""Texts embedded per second beside llama.cpp and OpenVINO, which take turns with enginebox.

    python benchmarks/embeddings.py BUNDLE --llama-server PROGRAM --gguf FILE --openvino FOLDER

enginebox and llama.cpp are timed over HTTP. OpenVINO runs in this process, so use a Python that has it.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable

from servers import Server, enginebox_command, llama_command, started

Embedder = Callable[[list[str]], object]

# Each is one token in BERT's vocabulary.
_VOCABULARY = ["a", "bridge", "carries", "five", "heavy", "over", "road", "trains", "valley", "winter"]
_OPENVINO_BATCH = 8


def text(word_counts: range) -> str:
    return " ".join(random.choices(_VOCABULARY, k=random.choice(word_counts)))


WORKLOADS: dict[str, Callable[[], list[list[str]]]] = {
    "passages": lambda: [[text(range(20, 201)) for _ in range(64)] for _ in range(4)],
    "query": lambda: [[text(range(6, 13))] for _ in range(200)],
}


class OpenVino:
    def __init__(self, folder: str) -> None:
        import openvino
        import transformers

        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.enable_padding()
        self._model = openvino.compile_model(f"{folder}/openvino_model.xml", "CPU")

    def __call__(self, texts: list[str]) -> None:
        waiting = sorted(texts, key=len)  # so that a batch has little padding
        while waiting:
            encodings = self._tokenizer.encode_batch(waiting[:_OPENVINO_BATCH])
            del waiting[:_OPENVINO_BATCH]
            columns = zip(
                *((each.ids, each.attention_mask, each.type_ids) for each in encodings), strict=True
            )
            names = "input_ids", "attention_mask", "token_type_ids"
            states = self._model(dict(zip(names, map(list, columns), strict=True)))[0]
            states.mean(axis=1)


def texts_per_second(embed: Embedder, requests: list[list[str]]) -> float:
    begun = time.perf_counter()
    for texts in requests:
        embed(texts)
    return sum(map(len, requests)) / (time.perf_counter() - begun)


def embed_a_word(server: Server) -> object:
    return server.embed(["a"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    for flag in ("--llama-server", "--gguf", "--openvino"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    llama = [
        *llama_command(arguments.llama_server, arguments.gguf),
        "--embeddings",
        "-b",
        "2048",
        "-ub",
        "512",
    ]
    with (
        started(enginebox_command(arguments.bundle), embed_a_word) as ours,
        started(llama, embed_a_word) as theirs,
    ):
        embedders: list[Embedder] = [ours.embed, theirs.embed, OpenVino(arguments.openvino)]
        embedders[-1](["a"])
        print("| Workload | enginebox | llama.cpp | OpenVINO | Ratio to the best peer |")
        for name, make_requests in WORKLOADS.items():
            rounds = []
            for _ in range(arguments.rounds):
                requests = make_requests()
                rounds.append([texts_per_second(embed, requests) for embed in embedders])
            rates = list(map(statistics.median, zip(*rounds, strict=True)))
            cells = " | ".join(f"{rate:.1f}" for rate in rates)
            print(f"| {name} | {cells} | {rates[0] / max(rates[1:]):.2f} |", flush=True)


if __name__ == "__main__":
    main()
