"""The gaps between the tokens of running streams while long prompts or images arrive, beside llama.cpp.

    python benchmarks/smoothness.py BUNDLE --llama-server PROGRAM --gguf FILE [--mmproj FILE]

Four streams run all the time. Another client sends prompts of 2,048 tokens, or with --mmproj images, one after
another and with a short pause. random_vision_model.py makes a model for the images.
"""

import argparse
import base64
import contextlib
import io
import itertools
import os
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from PIL import Image
from servers import Server, enginebox_command, llama_command, random_ids, started

STREAMS = 4
STREAM_TOKENS = 1200
ARRIVALS = 3
PAUSE_SECONDS = 0.5
IMAGE_SIZE = 448


def first_token(server: Server) -> object:
    return server.complete("Hello", 1)  # with --mmproj, llama-server takes no token ids


def send_long_prompt(server: Server) -> None:
    server.complete(random_ids(2048), 1)


def send_image(server: Server) -> None:
    file = io.BytesIO()
    Image.frombytes("RGB", (IMAGE_SIZE, IMAGE_SIZE), os.urandom(3 * IMAGE_SIZE**2)).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    server.chat([{"type": "image_url", "image_url": {"url": url}}], 1)


def gaps_until(server: Server, stop: threading.Event) -> list[float]:
    gaps = []
    while not stop.is_set():
        with contextlib.closing(
            server.token_times(f"Story {random_ids(1)}. Once upon a time", STREAM_TOKENS)
        ) as times:
            for earlier, later in itertools.pairwise(times):
                gaps.append(later - earlier)
                if stop.is_set():
                    break
    return gaps


def measure(server: Server, send: Callable[[Server], None]) -> list[float]:
    """The median gap, the 99th percentile and the longest, and the mean time that an arrival took."""
    stop = threading.Event()
    waits = []
    with ThreadPoolExecutor(STREAMS) as pool:
        streams = [pool.submit(gaps_until, server, stop) for _ in range(STREAMS)]
        try:
            for _ in range(ARRIVALS):
                time.sleep(PAUSE_SECONDS)
                begun = time.perf_counter()
                send(server)
                waits.append(time.perf_counter() - begun)
        finally:
            stop.set()
    gaps = [gap for stream in streams for gap in stream.result()]
    percentiles = statistics.quantiles(gaps, n=100, method="inclusive")
    return [percentiles[49], percentiles[98], max(gaps), statistics.mean(waits)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--gguf", required=True)
    parser.add_argument("--mmproj")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    llama = llama_command(arguments.llama_server, arguments.gguf)
    llama += ["--mmproj", arguments.mmproj] if arguments.mmproj else []
    send = send_image if arguments.mmproj else send_long_prompt

    with started(enginebox_command(arguments.bundle)) as ours, started(llama, first_token) as theirs:
        rounds = [(measure(ours, send), measure(theirs, send)) for _ in range(arguments.rounds)]
    print("| | Median gap | 99th percentile | Longest | Arrival to first token |")
    for name, results in zip(("enginebox", "llama.cpp"), zip(*rounds, strict=True), strict=True):
        medians = map(statistics.median, zip(*results, strict=True))
        print(f"| {name} | {' | '.join(f'{1000 * seconds:.0f} ms' for seconds in medians)} |")


if __name__ == "__main__":
    main()
