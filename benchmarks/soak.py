"""Soaks a server on loopback with good, bad and dropped requests, and checks that it is none the worse.

    scripts/tiny-checkpoint /tmp/tiny && python benchmarks/soak.py /tmp/tiny --neighbour-seconds 0
    python benchmarks/soak.py HuggingFaceTB/SmolLM2-135M-Instruct --requests 0
    python benchmarks/soak.py sentence-transformers/all-MiniLM-L6-v2 --task embed --requests 2000

It fails on any 5xx or unexpected reply, on a block still held at the end, or if either process's
memory has grown too far beyond its level after the first tenth of the requests.

Then a plain stream runs beside each of several costly kinds of request. It fails if the stream's longest
gap is over 3 times what it is beside plain requests. With --requests 0, only this part runs. It is left out for
a model that embeds or scores.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
from neighbours import CHAT, COMPLETIONS, compare_gaps, silent_host

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
AGENT_SHARE, BAD_SHARE, DROPPED_SHARE = 0.3, 0.2, 0.1
# What the server's allocator holds free after a burst of large bodies varies by a tenth of its memory.
ALLOWED_GROWTH = {"server": 0.15, "engine": 0.05}
MEMORY = {
    "server": "process_resident_memory_bytes",
    "engine": "enginebox_engine_process_resident_memory_bytes",
}
LOAD = ("enginebox_requests_running", "enginebox_requests_waiting", "enginebox_kv_cache_usage_ratio")
STREAM_END = re.compile(
    r"(data: \[DONE]|event: (message_stop|response.completed|response.incomplete)\n.*)\n\n$"
)
WORDS = ("the", "boats", "go", "out", "before", "light", "Straße", "港口", "🦜", "\n", "<|end|>", "{")

GOOD_EXTRAS = (
    {},
    {"temperature": 0},
    {"n": 3},
    {"top_k": 5, "top_p": 0.8, "seed": 7},
    {"stop": ["e", "the"]},
    {"repetition_penalty": 1.2, "presence_penalty": 0.5, "logit_bias": {"9": 4}},
    {"return_token_ids": True, "ignore_eos": True},
)
BAD_EXTRAS = (
    {"temperature": -1},
    {"max_tokens": 10**9, "echo": True},  # Messages takes any limit, but has no echo
    {"n": 10**6},
    {"model": "another"},
    {"no_such_field": 1},
    {"stream": "perhaps"},
    {"logit_bias": {"99999999": 1}},
    {"prompt": "a" * 100_000},
    {"prompt": "\ud800"},
    {"input": "a " * 100_000, "truncate_prompt_tokens": None},
    {"documents": ["\ud800"]},
)
BAD_BODIES = (b"", b"{", b"[]", b"\xff\xfe", b"[" * 5000)


def retrieval_request(generator: random.Random, task: str) -> tuple[str, dict[str, Any]]:
    query, *texts = (
        " ".join(generator.choices(WORDS, k=generator.choice([1, 8, 8, 30, 300])))
        for _ in range(generator.randint(2, 4))
    )
    kinds = [
        ("/v1/rerank", {"query": query, "documents": texts, "top_n": 2}),
        ("/score", {"queries": query, "documents": texts}),
    ]
    if task == "embed":
        kinds += [
            ("/v1/embeddings", {"input": query, "dimensions": 8}),
            ("/v1/embeddings", {"input": texts, "encoding_format": "base64"}),
            ("/v1/embeddings", {"input": generator.choices(range(3, 100), k=generator.randint(1, 100))}),
        ]
    path, body = generator.choice(kinds)
    return path, body | {"truncate_prompt_tokens": generator.choice([-1, 20])}


def good_request(generator: random.Random, task: str) -> tuple[str, dict[str, Any]]:
    if task != "generate":
        return retrieval_request(generator, task)
    shared_start = generator.choice(["", "The baker opens at six; the school bell rings at nine. "])
    text = shared_start + " ".join(generator.choices(WORDS, k=generator.randint(1, 12)))
    if generator.random() < AGENT_SHARE:
        return agent_request(generator, text)
    path, prompt = generator.choice(
        [
            (CHAT, {"messages": [{"role": "user", "content": text}]}),
            (CHAT, {"messages": [{"role": "user", "content": text}], "logprobs": True, "top_logprobs": 3}),
            (COMPLETIONS, {"prompt": text}),
            (COMPLETIONS, {"prompt": [text, text + "?"], "logprobs": 2}),
            (COMPLETIONS, {"prompt": generator.choices(range(3, 300), k=generator.randint(1, 100))}),
        ]
    )
    length = {"max_tokens": generator.randint(1, 32), "stream": generator.random() < 0.5}
    return path, prompt | length | generator.choice(GOOD_EXTRAS)


def agent_request(generator: random.Random, text: str) -> tuple[str, dict[str, Any]]:
    messages, limit = [{"role": "user", "content": text}], generator.randint(1, 32)
    path, body = generator.choice(
        [
            (RESPONSES, {"input": text, "max_output_tokens": limit}),
            (RESPONSES, {"input": messages, "instructions": "Go.", "max_output_tokens": limit}),
            (MESSAGES, {"messages": messages, "max_tokens": limit, "stop_sequences": ["e"]}),
            (MESSAGES, {"messages": messages, "max_tokens": limit, "system": "Go."}),
        ]
    )
    return path, body | {"stream": generator.random() < 0.5}


async def use_stored(client: httpx.AsyncClient, generator: random.Random, response_id: str) -> str | None:
    follow_up = {"input": "And?", "previous_response_id": response_id, "max_output_tokens": 4}
    method, path, body = generator.choice(
        [
            ("POST", RESPONSES, follow_up),
            ("GET", f"{RESPONSES}/{response_id}", None),
            ("GET", f"{RESPONSES}/{response_id}/input_items", None),
            ("DELETE", f"{RESPONSES}/{response_id}", None),
        ]
    )
    reply = await client.request(method, path, json=body)
    return None if reply.is_success else f"stored response: {reply.status_code} {reply.text[-200:]}"


async def send_good(client: httpx.AsyncClient, generator: random.Random, task: str) -> str | None:
    """What was wrong, if anything."""
    path, body = good_request(generator, task)
    reply = await client.post(path, json=body)
    whole = STREAM_END.search(reply.text) and 'data: {"error"' not in reply.text
    if reply.status_code != 200 or (body.get("stream") and not whole):
        return f"good request: {reply.status_code} {reply.text[-200:]}"
    if path == RESPONSES:
        return await use_stored(client, generator, re.findall(r"resp_\w+", reply.text)[0])
    return None


async def send_bad(client: httpx.AsyncClient, generator: random.Random, task: str) -> str | None:
    path, body = good_request(generator, task)
    content = json.dumps(body | generator.choice(BAD_EXTRAS)).encode()
    if generator.random() < 0.3:
        content = generator.choice(BAD_BODIES)
    reply = await client.post(path, content=content, headers={"content-type": "application/json"})
    if not reply.is_client_error or "error" not in reply.json():
        return f"bad request: {reply.status_code} {reply.text[-200:]}"
    return None


async def send_and_drop(client: httpx.AsyncClient, generator: random.Random, task: str) -> None:
    """Leaves in the middle of the request, straight after it, or a while into the reply."""
    path, body = good_request(generator, task)
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    lasting = {limit: 100, "ignore_eos": True} if task == "generate" else {}
    content = json.dumps(body | lasting).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: soak\r\nContent-Type: application/json\r\n"
    request = f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content
    _, writer = await asyncio.open_connection(client.base_url.host, client.base_url.port)
    writer.write(request[: generator.randrange(len(request))] if generator.random() < 0.2 else request)
    await asyncio.sleep(generator.choice([0, 0.05, 0.5]))
    writer.transport.abort()


async def run_client(url: str, task: str, numbers: Iterator[int], problems: collections.Counter[str]) -> None:
    # A client each: one pool of hundreds of connections would cost more than the server does.
    async with httpx.AsyncClient(base_url=url, timeout=300, trust_env=False, verify=False) as client:
        for number in numbers:
            generator = random.Random(number)
            shares = [DROPPED_SHARE, BAD_SHARE, 1 - DROPPED_SHARE - BAD_SHARE]
            (send,) = generator.choices([send_and_drop, send_bad, send_good], shares)
            try:
                problem = await send(client, generator, task)
            except (httpx.TransportError, OSError) as error:
                problem = f"connection: {error!r}"
            if problem:
                problems[problem] += 1


async def run_clients(
    url: str, task: str, count: int, numbers: range, problems: collections.Counter[str]
) -> None:
    shared = iter(numbers)
    await asyncio.gather(*(run_client(url, task, shared, problems) for _ in range(count)))


def settled_metrics(url: str) -> dict[str, float]:
    """Once the engine is idle, or has had half a minute to become so."""
    deadline = time.monotonic() + 30
    while True:
        rows = httpx.get(f"{url}/metrics", trust_env=False).text.splitlines()
        metrics = {row.split()[0]: float(row.split()[1]) for row in rows if not row.startswith("#")}
        if not any(metrics[name] for name in LOAD) or time.monotonic() > deadline:
            return metrics
        time.sleep(0.2)


@contextlib.contextmanager
def serving(model: str, log: Path, *flags: str) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    command = [sys.executable, "-m", "enginebox.cli", "serve", model, "--port=0", *flags]
    with log.open("wb") as output, subprocess.Popen([*command, "--threads=1"], stderr=output) as process:
        try:
            while not (announced := re.search(r" at (http://\S+)/v1", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield process, announced[1]
        finally:
            process.kill()


def soak(model: str, task: str, clients: int, requests: int, log: Path) -> collections.Counter[str]:
    problems: collections.Counter[str] = collections.Counter()
    # A pool that is too small for the load: it forces preemption, and all its pages are touched early.
    # The store of responses is small too, so that it is soon full.
    # Some bad requests are bad only for a field that their route lacks.
    flags = "--kv-cache-tokens=4096", "--response-store-mb=1", "--strict-fields"
    with serving(model, log, *flags) as (process, url):
        readings = []
        for numbers in (range(requests // 10), range(requests // 10, requests)):
            asyncio.run(run_clients(url, task, clients, numbers, problems))
            readings.append(settled_metrics(url))
        process.terminate()
        if process.wait(120) != 0:
            problems[f"exit status {process.returncode}"] += 1

    early, late = readings
    for name, value in late.items():
        if name.startswith(
            ("enginebox_requests_total", "enginebox_preemptions", "enginebox_generation", *LOAD)
        ):
            print(f"{name}: {value:.0f}")
    for name, metric in MEMORY.items():
        growth = late[metric] / early[metric] - 1
        print(
            f"{name} memory: {early[metric] / 2**20:.1f} MB, then {late[metric] / 2**20:.1f} MB ({growth:+.1%})"
        )
        if growth > ALLOWED_GROWTH[name]:
            problems[f"the {name}'s memory grew"] += 1
    problems.update(
        f"{name} is not 0" for name in (*LOAD, 'enginebox_requests_total{outcome="failed"}') if late[name]
    )
    problems.update(re.findall(r" (ERROR .*)", log.read_text()))
    return problems


def run_beside_neighbours(model: str, seconds: float, log: Path) -> list[str]:
    with silent_host() as host, serving(model, log, f"--allowed-media-domains={host}") as (_, url):
        problems = compare_gaps(int(url.rpartition(":")[2]), host, seconds)
    return problems + re.findall(r" (ERROR .*)", log.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a small checkpoint or bundle that has a chat template")
    parser.add_argument(
        "--task", choices=["generate", "embed", "score"], default="generate", help="the model's"
    )
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--neighbour-seconds", type=float, default=6, help="for each kind; 0 skips them")
    arguments = parser.parse_args()
    problems: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        if arguments.requests:
            problems += soak(arguments.model, arguments.task, arguments.clients, arguments.requests, log)
        if arguments.neighbour_seconds and arguments.task == "generate":
            problems.update(run_beside_neighbours(arguments.model, arguments.neighbour_seconds, log))
    for problem, count in problems.most_common(20):
        print(f"{count} x {problem}")
    sys.exit("FAILED" if problems else 0)


if __name__ == "__main__":
    main()
