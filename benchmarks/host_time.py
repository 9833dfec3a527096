"""How long a GPU would idle between decode steps, measured with no GPU.

    python benchmarks/host_time.py [--sequences 256] [--context 1024] [--steps 300] [--device-ms 20]

The real server runs, with a live HTTP stream for every sequence. Its backend computes nothing: it keeps the
timetable of a device on which each step takes a fixed time, and sleeps until the answers would be there. The
device idles whenever work reaches it after it has finished the last.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from enginebox.runtime.bundle.manifest import blocks_for
from enginebox.runtime.options import Capacity
from enginebox.runtime.sampling.draws import RANKED, Drawn, mask_bytes
from enginebox.runtime.text.tokenizer import Tokenizer
from enginebox.runtime.util.child import python_command
from enginebox.server.engine import process as engine_process
from enginebox.server.engine import worker as engine_worker

_SETTINGS = "HOST_TIME_SETTINGS"
_REQUEST_HEAD = "POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
_REQUEST_HEAD += "Content-Type: application/json\r\n"
_FIRST_ORDINARY_TOKEN = 100
_ANY_BIT_SET = re.compile(b"[^\0]")

_FIELDS = {"name": {"type": "string"}, "age": {"type": "integer"}, "is_active": {"type": "boolean"}}
_PERSON = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_ENDLESS_LIST = {"type": "array", "items": _PERSON, "minItems": 1000}
WORKLOADS = {
    "Plain sampling": {"ignore_eos": True},
    "Repetition penalty, 5 top logprobs": {"ignore_eos": True, "repetition_penalty": 1.05, "logprobs": 5},
    "JSON schema": {"structured_outputs": {"json": _ENDLESS_LIST}},
}


class SleepingBackend:
    description = "no device"
    runs_ahead = True

    def __init__(self, bundle, options, on_failure):
        self._settings = argparse.Namespace(**json.loads(os.environ[_SETTINGS]))
        length, count = options.context_length(bundle.manifest.geometry), options.max_num_seqs
        self.capacity = Capacity(length, count, 16384, count * blocks_for(length))
        self._token_count = bundle.manifest.vocabulary.token_count
        tokenizer = Tokenizer(bundle)
        self._value_ends = [token for token in range(256) if tokenizer.token_bytes(token) in (b'"', b",")]
        self._random = np.random.default_rng(0)
        self._free_at = self._idle = self._pretending = 0.0
        self._samples = []

    def run(self, step):
        self._occupy(self._settings.device_ms / 1000)
        if len(step.token_ids) == len(step.context_lens) == self._settings.sequences:
            self._samples.append((self._idle, time.process_time() - self._pretending))
            if len(self._samples) == self._settings.steps + 1:
                Path(self._settings.result).write_text(json.dumps(np.diff(self._samples, axis=0).tolist()))
        return self

    def draw(self, draws):
        self._occupy(0)
        return partial(self._wait, draws, self._free_at)

    def _now(self):
        """The clock stands still while answers are made up, since a real device would not need the host for that."""
        return time.perf_counter() - self._pretending

    def _occupy(self, seconds):
        now = self._now()
        self._idle += max(0, now - self._free_at)
        self._free_at = max(now, self._free_at) + seconds

    def _wait(self, draws, ready_at):
        began, count = time.thread_time(), len(draws.records)
        shape = count, 1 + draws.most_ranked
        token_ids = self._random.integers(_FIRST_ORDINARY_TOKEN, self._token_count, shape)
        ranked = np.zeros((count, draws.most_ranked), RANKED)
        ranked["token_id"] = token_ids[:, 1:]
        drawn = token_ids[:, 0].tolist()
        if draws.masks:
            drawn = [self._allowed_token(draws.masks, row, near) for row, near in enumerate(drawn)]
        self._pretending += time.thread_time() - began
        time.sleep(max(0, ready_at - self._now()))
        return Drawn(drawn, [-1.0] * count, ranked)

    def _allowed_token(self, masks, row, near):
        size = mask_bytes(self._token_count)
        start = row * size
        # A model ends a value after a few tokens, and random tokens hardly ever would.
        token = random.choice(self._value_ends)
        if random.random() < 0.3 and masks[start + token // 8] >> token % 8 & 1:
            return token
        found = _ANY_BIT_SET.search(masks, start + near // 8, start + size) or _ANY_BIT_SET.search(
            masks, start
        )
        return 8 * (found.start() - start) + found[0][0].bit_length() - 1


def main(role, *arguments):
    """Where child processes start."""
    if role == "engine":
        engine_worker.open_backend = SleepingBackend
        engine_worker.main(*arguments)
    else:
        from enginebox.cli.main import main as command

        engine_process.python_command = lambda _, *rest: python_command("host_time", "engine", *rest)
        sys.argv[1:] = ["serve", *arguments]
        command()


def serve_streams(bundle, requests, result):
    flags = ["--port", "0", "--max-num-seqs", str(len(requests)), "--served-model-name", "m"]
    command = python_command("host_time", "server", str(bundle), *flags, "--disable-log-requests")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            announcements = (re.search(r" at http://\S+:(\d+)/v1", line) for line in server.stderr)
            port = int(next(filter(None, announcements))[1])
            asyncio.run(_stream_all(port, requests, result))
        finally:
            server.kill()


async def _stream_all(port, requests, result):
    async def stream(request):
        body = json.dumps(request)
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            writer.write(f"{_REQUEST_HEAD}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            last = b""
            while received := await reader.read(1 << 16):
                last = received
                await asyncio.sleep(0.2)  # real clients use other machines' cores
            return last

    streams = [asyncio.create_task(stream(request)) for request in requests]
    while not (result.exists() and result.stat().st_size):
        ended, _ = await asyncio.wait(streams, timeout=0.1, return_when=asyncio.FIRST_COMPLETED)
        assert not ended, f"A stream ended before the measurement did: {ended.pop().result()[-400:]}"


def benchmark():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vocabulary", type=int, default=152_064, help="the tokenizer is grown to this size")
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument(
        "--device-ms", type=float, default=20, help="the time that a step takes on the device"
    )
    settings = parser.parse_args()

    from wide_vocabulary import POSITIONS, write_bundle

    shape = settings.sequences, settings.context
    prompts = np.random.default_rng(0).integers(_FIRST_ORDINARY_TOKEN, settings.vocabulary, shape).tolist()
    # The first sequences decode while the last still arrive, and must not end before them.
    common = {"model": "m", "max_tokens": POSITIONS - settings.context, "temperature": 0.8, "stream": True}
    with tempfile.TemporaryDirectory() as scratch:
        bundle = write_bundle(Path(scratch), settings.tokenizer, settings.vocabulary)
        print(
            "| Every request has | Device idle, mean | 99th percentile | Engine's CPU time |\n|---|---|---|---|"
        )
        for name, fields in WORKLOADS.items():
            result = Path(scratch, name)
            os.environ[_SETTINGS] = json.dumps(vars(settings) | {"result": str(result)})
            serve_streams(bundle, [common | fields | {"prompt": prompt} for prompt in prompts], result)
            idle, cpu = 1000 * np.array(json.loads(result.read_text())).T
            figures = idle.mean(), np.percentile(idle, 99), cpu.mean()
            print(f"| {name} |", " | ".join(f"{each:.2f} ms" for each in figures), "|", flush=True)


if __name__ == "__main__":
    benchmark()
