"""Runs the enginebox command, and talks to the servers that it starts. It must work on Python 3.8."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

COMMAND = [sys.executable, "-m", "enginebox.cli"]


def run(*arguments, env=None, timeout=300, **options):
    command = [*COMMAND, *map(str, arguments)]
    environment = {**os.environ, **(env or {})}
    return subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, env=environment, **options
    )


def assert_refused(result, *words):
    said = result.stdout + result.stderr
    assert result.returncode != 0 and "Traceback" not in said, said
    for word in words:
        assert word in said, said


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def together(function, items):
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


class Server:
    def __init__(self, process, log_file):
        self.process = process
        self._log_file = log_file
        self.url = wait_for(self._announced_url, seconds=300)
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    @property
    def log(self):
        return self._log_file.read_text()

    @property
    def engine_pid(self):
        (child,) = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()
        return int(child)

    def post(self, path, **body):
        return self.http.post(path, json={"model": "m", **body})

    def ok(self, path, **body):
        reply = self.post(path, **body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def complete(self, prompt, **body):
        return self.ok("/v1/completions", **{"prompt": prompt, "temperature": 0, **body})

    def chat(self, content, **body):
        messages = [{"role": "user", "content": content}]
        return self.ok("/v1/chat/completions", **{"messages": messages, "temperature": 0, **body})

    def stream(self, path, **body):
        reply = self.post(path, **{"stream": True, "temperature": 0, **body})
        assert reply.status_code == 200, reply.text
        *events, last = [line[len("data: ") :] for line in reply.text.splitlines() if line]
        assert last == "[DONE]"
        return [json.loads(event) for event in events]

    def metric(self, name):
        rows = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.http.get("/metrics").text, re.MULTILINE)
        assert rows, f"no metric {name}"
        return sum(map(float, rows))

    def _announced_url(self):
        assert self.process.poll() is None, self.log
        match = re.search(r" at (http://\S+)/v1", self.log)
        return match and match[1]


@contextlib.contextmanager
def serving(*arguments, env=None):
    """A server on a free loopback port, with its model named "m"."""
    command = [*COMMAND, "serve", *map(str, arguments), "--port", "0", "--served-model-name", "m"]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **(env or {})})
        try:
            server = Server(process, Path(log.name))
            with server.http:
                yield server
        finally:
            process.kill()
            process.wait()
