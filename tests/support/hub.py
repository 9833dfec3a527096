"""As much of the Hugging Face hub as downloading a model uses, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
SLOW_PIECE_BYTES = 1 << 16

_ROUTE = re.compile(
    r"(?:/api/models)?/(?P<model>[^/]+/[^/]+)"
    r"(?:/(?P<action>revision|tree|resolve)/(?P<revision>[^/]+)(?:/(?P<file>.+))?)?"
)


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.closing = threading.Event()
        self.reset()

    def server_close(self):
        self.closing.set()
        super().server_close()

    def reset(self):
        self.models = {}
        """Each model's files, as bytes by name."""
        self.gated = set()
        self.refused_files = set()
        self.is_refusing = False
        self.downloads = []
        self.commit = COMMIT
        self.faults = {}
        """By how a request such as "HEAD /a/b/resolve/COMMIT/config.json" starts and ends: a status, or a
        name from `_misbehave`."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        request = f"{self.command} {urlsplit(self.path).path}"
        faults = [
            fault
            for (start, end), fault in hub.faults.items()
            if request.startswith(start) and request.endswith(end)
        ]
        if faults:
            self._misbehave(faults[0], route)
        elif route is None or hub.is_refusing or route["file"] in hub.refused_files:
            self._reply(403)
        elif route["model"] not in hub.models:
            self._reply(404, {"X-Error-Code": "RepoNotFound"})
        elif route["revision"] not in (None, "main", hub.commit):
            self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif route["action"] != "resolve":
            self._describe(route["model"], as_tree=route["action"] == "tree")
        elif route["model"] in hub.gated:
            self._reply(401, {"X-Error-Code": "GatedRepo"})
        else:
            content = hub.models[route["model"]][route["file"]]
            if self.command == "GET":
                hub.downloads.append(route["file"])
            self._reply(200, {"ETag": f'"{_hash(content)}"', "X-Repo-Commit": hub.commit}, content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _misbehave(self, fault, route):
        closing = self.server.closing
        if fault == "silent":
            closing.wait()
        elif fault == "login page":
            self._reply(200, body=b"<html>Sign in to this network</html>")
        elif fault in ("slow", "stalled"):
            content = self.server.models[route["model"]][route["file"]]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            for start in range(0, len(content), SLOW_PIECE_BYTES):
                self.wfile.write(content[start : start + SLOW_PIECE_BYTES])
                if closing.wait(0.4 if fault == "slow" else None):
                    break
        else:
            self._reply(fault, {"X-Error-Code": "RepoNotFound"} if fault == 401 else {})

    def _describe(self, model, as_tree):
        files = self.server.models[model]
        tree = [
            {"type": "file", "path": name, "size": len(content), "oid": _hash(content)}
            for name, content in files.items()
        ]
        info = {"id": model, "sha": self.server.commit, "siblings": [{"rfilename": name} for name in files]}
        self._reply(200, body=json.dumps(tree if as_tree else info).encode())

    def _reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _hash(content):
    return hashlib.sha1(content).hexdigest()


def announced_downloads(model, cache):
    """The sizes that downloading it tells of beforehand. Here, since a child process cannot import a test."""
    from enginebox.export.checkpoint.locate import locate

    sizes = []
    locate(model, download_dir=cache, before_download=lambda config, download: sizes.append(download.size))
    return sizes


def located_commit(model, cache, silent_seconds=1.0):
    from huggingface_hub import constants

    from enginebox.export.checkpoint import hub
    from enginebox.export.checkpoint.locate import locate

    with (
        mock.patch.object(hub, "_PATIENCE_WITH_COPY", hub._Patience(silent_seconds, silent_seconds)),
        mock.patch.object(constants, "DOWNLOAD_CHUNK_SIZE", SLOW_PIECE_BYTES),
    ):
        return locate(model, download_dir=cache, before_download=lambda config, download: None).revision
