"""What prompt lookup gains where a reply copies its prompt, and what it costs where it does not.

python benchmarks/speculation.py BUNDLE [--speculative-tokens 7]
"""

import argparse
import inspect
import statistics
import textwrap
import time

from servers import enginebox_command, started

ROUNDS = 3
_SOURCE = inspect.getsource(textwrap.TextWrapper._handle_long_word)
_EDITED_START = _SOURCE.splitlines()[0].replace("cur_line", "line")
CASES = {
    "copy and edit": (f"# Before:\n{_SOURCE}\n# After renaming cur_line to line:\n{_EDITED_START}\n", {}),
    "free text": ("Write a story about a lighthouse keeper.\n\n", {"temperature": 1, "seed": 0}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--speculative-tokens", default="7")
    arguments = parser.parse_args()
    uncached = enginebox_command(arguments.bundle, "--no-enable-prefix-caching")

    print("| Prompt | Off | On | Ratio |")
    with (
        started(uncached) as off,
        started([*uncached, "--speculative-tokens", arguments.speculative_tokens]) as on,
    ):
        for name, (prompt, fields) in CASES.items():
            seconds: dict[object, list[float]] = {off: [], on: []}
            texts = set()
            for server in (off, on) * ROUNDS:
                begun = time.perf_counter()
                texts.add(server.complete(prompt, 384, **fields)["choices"][0]["text"])
                seconds[server].append(time.perf_counter() - begun)
            if len(texts) > 1:
                raise SystemExit("Speculation changed the output.")
            without, with_drafts = map(statistics.median, seconds.values())
            print(
                f"| {name} | {without:.2f} s | {with_drafts:.2f} s | {without / with_drafts:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
