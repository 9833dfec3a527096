"""Runs the enginebox command, and talks to the servers that it starts. It must work on Python 3.8."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

COMMAND = [sys.executable, "-m", "enginebox.cli"]
# As in a plain install. Where there is a torch, transformers imports it, which takes over three seconds.
_WITHOUT_TORCH = f"""
import os, runpy, sys
sys.modules["torch"] = None
# For the child process that exports.
folders = os.environ.get("PYTHONPATH"), {str(Path(__file__).with_name("without_torch"))!r}
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
runpy.run_module("enginebox.cli", run_name="__main__")
"""
COMMAND_WITHOUT_TORCH = [sys.executable, "-c", _WITHOUT_TORCH]


def run(*arguments, env=None, timeout=300, **options):
    command = [*COMMAND_WITHOUT_TORCH, *map(str, arguments)]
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
    def __init__(self, process, log_file, **client_options):
        self.process = process
        self._log_file = log_file
        self.url = wait_for(self._announced_url, seconds=300)
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, **client_options)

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
        *events, last = [
            line[len("data: ") :] for line in reply.text.splitlines() if line.startswith("data: ")
        ]
        assert last == "[DONE]"
        return [json.loads(event) for event in events]

    def metric(self, name):
        rows = re.findall(
            rf"^{re.escape(name)}(?:{{.*}})? (\S+)$", self.http.get("/metrics").text, re.MULTILINE
        )
        assert rows, f"no metric {name}"
        return sum(map(float, rows))

    def connect(self, receive_buffer=None):
        """A bare socket, for what no HTTP client would do."""
        connection = socket.socket()
        connection.settimeout(60)
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.connect(("127.0.0.1", self.http.base_url.port))
        return connection

    def load(self):
        names = ("requests_running", "requests_waiting", "kv_cache_usage_ratio")
        return tuple(self.metric(f"enginebox_{name}") for name in names)

    def _announced_url(self):
        assert self.process.poll() is None, self.log
        match = re.search(r" at (https?://\S+)/v1", self.log)
        return match and match[1]


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


def http_request(path, **body):
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content


@contextlib.contextmanager
def started(*arguments, env=None, command=COMMAND):
    """The process and its log file. It is killed at the end."""
    with tempfile.NamedTemporaryFile() as log:
        environment = {**os.environ, **(env or {})}
        process = subprocess.Popen([*command, *map(str, arguments)], stdout=log, stderr=log, env=environment)
        try:
            yield process, Path(log.name)
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def serving(*arguments, env=None, command=COMMAND, **client_options):
    """A server on a free loopback port, with its model named "m"."""
    arguments = ["serve", *arguments, "--port", "0", "--served-model-name", "m"]
    with started(*arguments, env=env, command=command) as (process, log_file):
        server = Server(process, log_file, **client_options)
        with server.http:
            yield server


@contextlib.contextmanager
def serving_models(**bundles):
    """A server on a free loopback port, with a model under each of these names."""
    models = [{"model": str(bundle), "served-model-name": name} for name, bundle in bundles.items()]
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        json.dump({"port": 0, "threads": 1, "max-model-len": 128, "models": models}, config)
        config.flush()
        with started("serve", "--config", config.name) as (process, log_file):
            server = Server(process, log_file)
            with server.http:
                yield server
