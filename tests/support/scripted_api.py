"""A stand-in for other makers' OpenAI servers, which answers as a test tells it to."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"


def event(**chunk):
    return f"data: {json.dumps(chunk)}\n\n".encode()


def said(content, finish_reason=None):
    return event(choices=[{"index": 0, "delta": {"content": content}, "finish_reason": finish_reason}])


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._begin(200, "application/json")
        self.wfile.write(b'{"data": [{"id": "vectors", "task": "embed"}, {"id": "theirs"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.keys.append(self.headers["Authorization"])
        reply = self.server.answer(body)
        if isinstance(reply, tuple):
            self._begin(reply[0], "application/json")
            self.wfile.write(json.dumps({"error": {"message": reply[1]}}).encode())
            return
        self._begin(200, "text/event-stream")
        with contextlib.suppress(ConnectionError):
            for piece in reply:
                self.wfile.write(piece)

    def _begin(self, status, content_type):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def scripted_api(answer):
    """`answer(body)` gives a stream's pieces, or a tuple of a status and a message."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.bodies, server.keys = answer, [], []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
