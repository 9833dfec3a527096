"""As much of the Hugging Face hub as downloading a model uses, on loopback."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34

_ROUTE = re.compile(
    r"(?:/api/models)?/(?P<model>[^/]+/[^/]+)"
    r"(?:/(?P<action>revision|tree|resolve)/(?P<revision>[^/]+)(?:/(?P<file>.+))?)?"
)


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.models = {}
        """Each model's files, as bytes by name."""
        self.gated = set()
        self.refused_files = set()
        self.is_refusing = False
        self.downloads = []


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if route is None or hub.is_refusing or route["file"] in hub.refused_files:
            self._reply(403)
        elif route["model"] not in hub.models:
            self._reply(404, {"X-Error-Code": "RepoNotFound"})
        elif route["revision"] not in (None, "main", COMMIT):
            self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif route["action"] != "resolve":
            self._describe(route["model"], as_tree=route["action"] == "tree")
        elif route["model"] in hub.gated:
            self._reply(401, {"X-Error-Code": "GatedRepo"})
        else:
            content = hub.models[route["model"]][route["file"]]
            if self.command == "GET":
                hub.downloads.append(route["file"])
            self._reply(200, {"ETag": f'"{_hash(content)}"', "X-Repo-Commit": COMMIT}, content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _describe(self, model, as_tree):
        files = self.server.models[model]
        tree = [
            {"type": "file", "path": name, "size": len(content), "oid": _hash(content)}
            for name, content in files.items()
        ]
        info = {"id": model, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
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
