"""A real Ray on loopback, with our application on it, in a process group of its own."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from .command import Server

_DRIVER = """
import json, os, sys
import ray
from ray import serve
from enginebox.cli.ray_serve import build

folder, port, arguments = sys.argv[1:]
ray.init(
    address="local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100 << 20,
    _temp_dir=folder,
)
serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
serve.run(build(json.loads(arguments)))
print(f"The cluster answers on http://127.0.0.1:{port}", flush=True)
sys.stdin.read()
ray.shutdown()
"""


class _Cluster(Server):
    def _announced_url(self):
        """Not the line that each replica's own server logs."""
        assert self.process.poll() is None, self.log
        match = re.search(r"The cluster answers on (\S+)\n", self.log)
        return match and match[1]


def _private_environment(home):
    # With no cluster file, Ray asks the clouds' metadata addresses where it is, even with usage stats off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return inherited | {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray to loopback
        "RAY_memory_monitor_refresh_ms": "0",  # other tests' memory is no reason to kill a replica
        "RAY_DEDUP_LOGS": "0",
        # On a busy machine, Ray would give up on a proxy that is only slow.
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
        "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
    }


@contextlib.contextmanager
def ray_cluster(**arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # Not pytest's folder: the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        log_file = Path(folder, "driver.log")
        with log_file.open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-c", _DRIVER, folder, str(port), json.dumps(arguments)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=_private_environment(Path(folder)),
                start_new_session=True,
            )
        try:
            server = _Cluster(process, log_file)
            with server.http:
                yield server
        finally:
            print(log_file.read_text())
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=60)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
