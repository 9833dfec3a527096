"""Starts the servers that the benchmarks time, on loopback. It needs only the standard library."""

import contextlib
import json
import os
import random
import socket
import statistics
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    port: int
    seconds_to_first_token: float = 0

    def complete(self, prompt: list[int] | str, tokens: int, **fields: object) -> dict:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, **fields}
        answer = self._post("/v1/completions", body)
        if answer["usage"]["completion_tokens"] != tokens * fields.get("n", 1):
            raise RuntimeError(f"The reply was cut short: {answer['usage']}")
        return answer

    def chat(self, content: str | list[dict], tokens: int, **fields: object) -> dict:
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": tokens, "temperature": 0}
        return self._post("/v1/chat/completions", body | fields)

    def token_times(self, prompt: str, tokens: int) -> Iterator[float]:
        """When each piece of a streamed reply came. Closing the iterator ends the request."""
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        with self._open("/v1/completions", body) as reply:
            yield from (time.perf_counter() for line in reply if line.startswith(b"data: {"))

    def embed(self, texts: list[str]) -> dict:
        return self._post("/v1/embeddings", {"input": texts, "encoding_format": "base64"})

    def _post(self, path: str, body: dict) -> dict:
        with self._open(path, body) as reply:
            return json.load(reply)

    def _open(self, path: str, body: dict) -> BinaryIO:
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        return _DIRECT.open(request, timeout=900)


def _first_token(server: Server) -> object:
    return server.complete(random_ids(8), 1)


@contextlib.contextmanager
def started(command: list[str], ask: Callable[[Server], object] = _first_token) -> Iterator[Server]:
    """`command` must take --port. The server is ready once `ask` gets an answer."""
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    begun = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, "--port", str(port)], **quiet) as process:
        try:
            while not _answers(Server(process, port), ask):
                if process.poll() is not None:
                    raise SystemExit(f"This ended with status {process.returncode}: {' '.join(command)}")
                time.sleep(0.01)
            yield Server(process, port, time.perf_counter() - begun)
        finally:
            process.kill()


def _answers(server: Server, ask: Callable[[Server], object]) -> bool:
    try:
        return bool(ask(server))
    except urllib.error.HTTPError as error:
        if error.code != 503:  # which llama-server answers while it loads
            raise SystemExit(f"The server answered {error.code}: {error.read().decode()}") from None
        return False
    except OSError:
        return False


def enginebox_command(bundle: str, *flags: str) -> list[str]:
    return ["enginebox", "serve", bundle, "--disable-log-requests", *flags]


def command_of_install(python: str, bundle: str, *flags: str) -> list[str]:
    # -I keeps the working folder and PYTHONPATH from supplying another install's code.
    return [python, "-I", "-m", "enginebox.cli", *enginebox_command(bundle, *flags)[1:]]


def llama_command(program: str, gguf: str) -> list[str]:
    threads = str(len(os.sched_getaffinity(0)))
    return [program, "-m", gguf, "--host", "127.0.0.1", "-t", threads, "-np", "16", "-c", "8192", "-kvu"]


def ratios_text(ours: list[float], theirs: list[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def random_ids(count: int) -> list[int]:
    """New each time, so that no cache has seen them."""
    return [random.randrange(1000, 30000) for _ in range(count)]
