"""Starts the servers that the benchmarks time, on loopback. It needs only the standard library."""

import contextlib
import json
import os
import random
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    port: int
    seconds_to_first_token: float = 0

    def complete(self, prompt: list[int] | str, tokens: int, **fields: object) -> dict:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, **fields}
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with _DIRECT.open(request, timeout=900) as reply:
            answer = json.load(reply)
        if answer["usage"]["completion_tokens"] != tokens * fields.get("n", 1):
            raise RuntimeError(f"The reply was cut short: {answer['usage']}")
        return answer


@contextlib.contextmanager
def started(command: list[str]) -> Iterator[Server]:
    """`command` must take --port."""
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    begun = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, "--port", str(port)], **quiet) as process:
        try:
            while not _answers(Server(process, port)):
                if process.poll() is not None:
                    raise SystemExit(f"This ended with status {process.returncode}: {' '.join(command)}")
                time.sleep(0.01)
            yield Server(process, port, time.perf_counter() - begun)
        finally:
            process.kill()


def _answers(server: Server) -> bool:
    try:
        return bool(server.complete(random_ids(8), 1))
    except OSError:
        return False


def enginebox_command(bundle: str, *flags: str) -> list[str]:
    return ["enginebox", "serve", bundle, "--disable-log-requests", *flags]


def llama_command(program: str, gguf: str) -> list[str]:
    threads = str(len(os.sched_getaffinity(0)))
    return [program, "-m", gguf, "--host", "127.0.0.1", "-t", threads, "-np", "16", "-c", "8192", "-kvu"]


def random_ids(count: int) -> list[int]:
    """New each time, so that no cache has seen them."""
    return [random.randrange(1000, 30000) for _ in range(count)]
