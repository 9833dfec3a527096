"""The soak's second part: the longest gap in a plain stream, while one kind of costly request runs beside it."""

import base64
import collections
import contextlib
import http.client
import io
import itertools
import json
import random
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from PIL import Image

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ALLOWED_RATIO = 3
PLAIN = "plain requests"
PLAIN_CLIENTS = 4
PLAIN_PROMPT_TOKENS = 512
PADDING = "u" * 100_000  # makes a body a large one


@dataclass(frozen=True)
class Neighbour:
    path: str
    body: Callable[[], bytes]
    clients: int = 1
    hangs_up: bool = False


def encoded(**fields: Any) -> bytes:
    return json.dumps({"max_tokens": 1, **fields}).encode()


def constant(path: str, clients: int = 1, hangs_up: bool = False, **fields: Any) -> Neighbour:
    """Encoded beforehand, since that would delay this process's own reading of the stream."""
    body = encoded(**fields)
    return Neighbour(path, lambda: body, clients, hangs_up)


def random_ids(count: int) -> list[int]:
    return random.choices(range(3, 300), k=count)


def showing(url: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def grey_image(width: int, height: int) -> str:
    file = io.BytesIO()
    Image.new("L", (width, height), 128).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def neighbours(context: int, silent_host: str) -> dict[str, Neighbour]:
    plain_length, echo_length = min(PLAIN_PROMPT_TOKENS, context - 16), min(1000, context - 16)
    go = [{"role": "user", "content": "Go."}]
    prompts = [random_ids(1) for _ in range(2048)]
    schema = {
        "type": "object",
        "properties": {f"field_{number}": {"type": "string"} for number in range(600)},
    }
    unanswered = showing(f"http://{silent_host}/image.png")
    return {
        PLAIN: Neighbour(
            COMPLETIONS, lambda: encoded(prompt=random_ids(plain_length), max_tokens=16), PLAIN_CLIENTS
        ),
        "echo with logprobs": constant(
            COMPLETIONS, prompt=random_ids(echo_length), n=128, echo=True, logprobs=20
        ),
        "lists at the limit": constant(COMPLETIONS, prompt=prompts, logit_bias=dict.fromkeys(range(64), 1)),
        "lists past the limit": constant(COMPLETIONS, prompt=prompts, stop_token_ids=random_ids(500_000)),
        "a million token ids": constant(COMPLETIONS, prompt=random_ids(1_000_000)),
        "10,000 messages": constant(CHAT, messages=go * 10_000),
        "a body of 30 MB": constant(COMPLETIONS, prompt=[5], user="u" * 30_000_000),
        "a schema of 600 properties": constant(
            CHAT, messages=go, max_tokens=8, structured_outputs={"json": schema}
        ),
        "a thin image": constant(CHAT, messages=showing(grey_image(65_535, 1))),
        "an image past the limit": constant(CHAT, messages=showing(grey_image(4_000_000, 1))),
        "slow fetches": constant(CHAT, clients=8, messages=unanswered, user=PADDING),
        "dropped fetches": constant(CHAT, clients=8, hangs_up=True, messages=unanswered, user=PADDING),
    }


@contextlib.contextmanager
def sent(port: int, path: str, body: bytes | None) -> Iterator[http.client.HTTPConnection]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
        yield connection


def keep_sending(port: int, neighbour: Neighbour, until: float) -> collections.Counter[int]:
    """How many replies had each status. 0 stands for hanging up."""
    statuses: collections.Counter[int] = collections.Counter()
    while not statuses or time.monotonic() < until:
        with sent(port, neighbour.path, neighbour.body()) as connection:
            if neighbour.hangs_up:
                statuses[0] += 1
            else:
                reply = connection.getresponse()
                statuses[reply.status] += 1
                while reply.read(1 << 20):
                    pass
            time.sleep(0.05)
    return statuses


def token_gaps(port: int, context: int) -> Iterator[float]:
    """Of one stream after another. The wait for a first token is time in the queue, and no gap."""
    body = encoded(prompt=[5], max_tokens=context - 1, ignore_eos=True, stream=True, return_token_ids=True)
    while True:
        with sent(port, COMPLETIONS, body) as connection:
            reply = connection.getresponse()
            if reply.status == 429:  # the neighbour has filled the queue
                time.sleep(0.05)
                continue
            if reply.status != 200:
                raise RuntimeError(f"The plain stream was refused: {reply.read()!r}")
            arrivals = (time.monotonic() for line in reply if line.startswith(b"data: "))
            yield from (later - earlier for earlier, later in itertools.pairwise(arrivals))


def longest_gap(
    port: int, context: int, neighbour: Neighbour, seconds: float
) -> tuple[float, collections.Counter[int]]:
    with contextlib.closing(token_gaps(port, context)) as gaps, ThreadPoolExecutor(neighbour.clients) as pool:
        next(gaps)
        until = time.monotonic() + seconds
        clients = [pool.submit(keep_sending, port, neighbour, until) for _ in range(neighbour.clients)]
        longest = next(gaps)
        while not all(client.done() for client in clients):
            longest = max(longest, next(gaps))
    return longest, sum((client.result() for client in clients), collections.Counter())


@contextlib.contextmanager
def silent_host() -> Iterator[str]:
    """Takes connections on loopback, and never answers."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def compare_gaps(port: int, image_host: str, seconds: float) -> list[str]:
    """Prints a table, and returns the problems."""
    with sent(port, "/v1/models", None) as connection:
        context = json.load(connection.getresponse())["data"][0]["max_model_len"]
    problems = []
    gaps = {}
    print("| Beside | Longest gap | Ratio | Their replies |\n|---|---|---|---|")
    for name, neighbour in neighbours(context, image_host).items():
        gaps[name], statuses = longest_gap(port, context, neighbour, seconds)
        ratio = gaps[name] / gaps[PLAIN]
        replies = ", ".join(f"{count} x {status or 'hung up'}" for status, count in sorted(statuses.items()))
        print(f"| {name} | {gaps[name] * 1000:.0f} ms | {ratio:.2f} | {replies} |", flush=True)
        if ratio > ALLOWED_RATIO:
            problems.append(f"the gap beside {name} is over {ALLOWED_RATIO} times the plain one")
        if max(statuses) >= 500 or (name == PLAIN and set(statuses) != {200}):
            problems.append(f"{name} got {replies}")
    return problems
