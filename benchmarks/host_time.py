"""CPU time that the engine's process spends on one decode step, apart from the model: scheduling, packing, output.

    python benchmarks/host_time.py [MODEL] [--sequences 256] [--context 1024] [--steps 500] [--device-ms 20]

A GPU idles for this long between steps. The backend here computes nothing and sleeps instead. The engine runs
once for a bare socket, and once behind the real server with a live HTTP stream for every sequence.
"""

import argparse
import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from enginebox.runtime.child import python_command
from enginebox.runtime.frontend.admission import Admission
from enginebox.runtime.manifest import blocks_for
from enginebox.runtime.options import Capacity, EngineOptions
from enginebox.runtime.params import SamplingParams
from enginebox.server.engine import process as engine_process
from enginebox.server.engine import worker as engine_worker
from enginebox.server.engine.wire import frame

_SETTINGS = "HOST_TIME_SETTINGS"
_REQUEST_HEAD = "POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
_REQUEST_HEAD += "Content-Type: application/json\r\n"


class NullBackend:
    description = "no device"

    def __init__(self, bundle, options):
        self._settings = argparse.Namespace(**json.loads(os.environ[_SETTINGS]))
        length, count = options.context_length(bundle.manifest.geometry), options.max_num_seqs
        self.capacity = Capacity(length, count, 16384, count * blocks_for(length))
        self._tokens = np.random.default_rng(0).integers(
            100, bundle.manifest.vocabulary.token_count, 1 << 16, np.int32
        )
        self._clock = []

    def run(self, step):
        if len(step.token_ids) == len(step.context_lens) == self._settings.sequences:
            self._clock.append(time.process_time())
            if len(self._clock) == self._settings.steps + 1:
                Path(self._settings.result).write_text(json.dumps(np.diff(self._clock).tolist()))
        time.sleep(self._settings.device_ms / 1000)
        return self

    def draw(self, draws):
        start = len(self._clock) * len(draws) % (1 << 15)
        return self._tokens[start : start + len(draws)], np.zeros(len(draws), np.float32)


def main(role, *arguments):
    """Where child processes start."""
    if role == "engine":
        engine_worker.open_backend = NullBackend
        engine_worker.main(*arguments)
    else:
        from enginebox.cli.main import main as command

        _use_null_engine()
        sys.argv[1:] = ["serve", *arguments]
        command()


def _use_null_engine():
    engine_process.python_command = lambda _, *arguments: python_command("host_time", "engine", *arguments)


def over_socket(bundle, prompts, new_tokens, result):
    _use_null_engine()
    with engine_process.EngineProcess(bundle, EngineOptions(max_num_seqs=len(prompts))) as process:
        admission = Admission(bundle.manifest, process.wait_until_ready().capacity)
        params = SamplingParams(max_tokens=new_tokens, temperature=0.8, ignore_eos=True)
        process.connection.sendall(b"".join(frame(admission.admit(prompt, params)) for prompt in prompts))
        while not _is_written(result):
            assert process.connection.recv(1 << 20), process.cause_of_death()


def over_http(bundle, prompts, new_tokens, result):
    flags = [
        "--port",
        "0",
        "--max-num-seqs",
        str(len(prompts)),
        "--served-model-name",
        "m",
        "--disable-log-requests",
    ]
    command = python_command("host_time", "server", str(bundle.path), *flags)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            announcements = (re.search(r" at http://\S+:(\d+)/v1", line) for line in server.stderr)
            port = int(next(filter(None, announcements))[1])
            asyncio.run(_stream_all(port, prompts, new_tokens, result))
        finally:
            server.kill()


async def _stream_all(port, prompts, new_tokens, result):
    async def stream(prompt):
        fields = {"model": "m", "prompt": prompt, "max_tokens": new_tokens, "temperature": 0.8}
        body = json.dumps(fields | {"stream": True, "ignore_eos": True})
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            writer.write(f"{_REQUEST_HEAD}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            while await reader.read(1 << 16):
                pass

    streams = [asyncio.create_task(stream(prompt)) for prompt in prompts]
    while not _is_written(result):
        ended, _ = await asyncio.wait(streams, timeout=0.1, return_when=asyncio.FIRST_COMPLETED)
        assert not ended, "A stream ended before the measurement did. Lower --context or --steps."


def _is_written(result):
    return result.exists() and result.stat().st_size > 0


def benchmark():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer"
    )
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument(
        "--device-ms", type=float, default=20, help="the sleep, in which the CPU's caches cool"
    )
    settings = parser.parse_args()

    from enginebox.cli.bundles import runnable_bundle
    from enginebox.cli.settings import Settings

    bundle = runnable_bundle(Settings(model=settings.model, target="cpu"))
    shape = settings.sequences, settings.context
    prompts = np.random.default_rng(0).integers(100, bundle.manifest.vocabulary.token_count, shape).tolist()
    print(
        f"{settings.sequences} sequences from {settings.context} tokens on, {settings.steps} steps; CPU ms a step"
    )
    for name, run in (("socket", over_socket), ("HTTP streams", over_http)):
        with tempfile.TemporaryDirectory() as scratch:
            result = Path(scratch, "result")
            os.environ[_SETTINGS] = json.dumps(vars(settings) | {"result": str(result)})
            # The first sequences decode while the last still arrive, and must not end before them.
            run(bundle, prompts, bundle.manifest.geometry.max_positions - settings.context, result)
            steps = 1000 * np.array(json.loads(result.read_text()))
        print(
            f"{name:<13} mean {steps.mean():.2f}  median {np.median(steps):.2f}  p99 {np.percentile(steps, 99):.2f}"
        )


if __name__ == "__main__":
    benchmark()
