"""Images are fetched only from listed hosts, within limits. The hosts here are the test's own, on loopback."""

import base64
import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

from enginebox.export import export
from enginebox.runtime import LLM, RequestError, SamplingParams
from enginebox.runtime.frontend import image_sources
from enginebox.runtime.frontend.request import ImagePart

from support.command import http_request, serving, wait_for
from support.faults import faulty_serving
from support.images import file_of, noise, save_mistral3, user

IMAGE = file_of(noise(30, 20))


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        route, _, argument = self.path.partition("?")
        with contextlib.suppress(OSError):
            if route == "/drip":
                self.wfile.write(b"HTTP/1.0 200 OK\r\n" + (b"\r\n" if argument == "body" else b"Slow: "))
                while not time.sleep(0.05):
                    self.wfile.write(b"x")
            if route == "/short":
                self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 99999\r\n\r\n" + IMAGE)
                return
            if route == "/silent":
                self.rfile.read()
                self.server.asked.append("hung up")
                return
            self.send_response({"/to": 302, "/loop": 307, "/missing": 404}.get(route, 200))
            self.send_header("Location", unquote(argument) or "/loop")
            self.end_headers()
            while self.wfile.write(IMAGE) and route == "/endless":
                pass

    def log_message(self, *_):
        pass


@pytest.fixture
def hosts():
    """The first is listed, and the second is not."""
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Host) for _ in range(2)]
    for server in servers:
        server.asked, server.name = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


def fetch(url, listed):
    return image_sources.load_image_files([ImagePart(url, "image")], [listed.name])[0].content


def test_a_listed_host_is_fetched_through_redirects(hosts):
    assert fetch(f"http://{hosts[0].name}/to?/an image.png", hosts[0]) == IMAGE


@pytest.mark.parametrize(
    "url",
    [
        "http://{other}/a",
        "http://{listed}/to?http://{other}/a",
        "http://{listed}/to?//{other}/a",
        "http://{listed}@{other}/a",
    ],
)
def test_no_request_reaches_a_host_that_is_not_listed(hosts, url):
    listed, other = hosts
    with pytest.raises(RequestError, match=r"--allowed-media-domains|no user name"):
        fetch(url.format(listed=listed.name, other=other.name), listed)
    assert other.asked == []


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("/missing", "404"),
        ("/short", "hung up"),
        ("/loop", "redirects"),
        ("/endless", "bytes"),
        ("/to?file:///a.png", "http"),
    ],
)
def test_a_fetch_that_goes_wrong_says_how(hosts, monkeypatch, path, said):
    monkeypatch.setattr(image_sources, "MAX_FETCHED_BYTES", 100_000)
    with pytest.raises(RequestError, match=said):
        fetch(f"http://{hosts[0].name}{path}", hosts[0])


@pytest.mark.parametrize("part", ["head", "body"])
def test_a_host_that_drips_is_cut_off(hosts, monkeypatch, part):
    monkeypatch.setattr(image_sources, "FETCH_SECONDS", 0.5)
    with pytest.raises(RequestError, match=r"within 0\.5 seconds"):
        fetch(f"http://{hosts[0].name}/drip?{part}", hosts[0])


def test_the_server_and_llm_fetch_only_once_the_host_is_listed(hosts, tmp_path):
    save_mistral3(tmp_path)
    bundle = export(tmp_path, tmp_path / "bundle")
    remote = [{"type": "image_url", "image_url": {"url": f"http://{hosts[0].name}/a.png"}}]
    ask = {"max_tokens": 2, "logprobs": True}
    with serving(bundle) as server:
        assert (
            server.post("/v1/chat/completions", messages=[{"role": "user", "content": remote}]).status_code
            == 400
        )
    messages = [{"role": "user", "content": remote}]
    with LLM(bundle, threads=1) as llm, pytest.raises(RequestError, match="allowed-media-domains"):
        llm.chat(messages)
    assert hosts[0].asked == []

    with LLM(bundle, threads=1, allowed_media_domains=[hosts[0].name]) as llm:
        fetched, inline = llm.chat(
            [messages, [user(IMAGE)]], SamplingParams(max_tokens=2, seed=0, logprobs=0)
        )
        assert fetched == inline
    with serving(bundle, "--allowed-media-domains", "127.0.0.1") as server:
        assert server.chat(remote, **ask)["choices"] == server.chat(user(IMAGE)["content"], **ask)["choices"]


def test_slow_fetches_hold_up_nothing_else_and_end_with_their_clients(hosts, tmp_path):
    save_mistral3(tmp_path)
    bundle = export(tmp_path, tmp_path / "bundle")
    host, large = hosts[0], {"user": "u" * 100_000, "max_tokens": 1}
    remote = [{"type": "image_url", "image_url": {"url": f"http://{host.name}/silent"}}]
    request = http_request("/v1/chat/completions", messages=[{"role": "user", "content": remote}], **large)
    with faulty_serving(bundle, "--allowed-media-domains", host.name) as server:
        with contextlib.ExitStack() as clients:
            for _ in range(20):
                clients.enter_context(server.connect()).sendall(request)
            wait_for(lambda: host.asked == ["/silent"] * 20)
            assert server.chat("Text", **large) and server.chat(user(IMAGE)["content"], **large)
        wait_for(lambda: host.asked.count("hung up") == server.log.count(" 499 ") == 20)
        assert "ERROR" not in server.log


@pytest.mark.parametrize("piece", range(3, 9))
def test_a_data_url_is_the_same_in_pieces(monkeypatch, piece):
    monkeypatch.setattr(image_sources, "_PIECE_CHARS", piece)
    for content in (IMAGE[:300], IMAGE[:301], IMAGE[:302]):
        text = base64.encodebytes(content).decode()
        for payload in (text, quote(text, safe=""), text.rstrip("=\n")):
            image = ImagePart(f"data:image/png;base64,{payload}", "image")
            assert image_sources.load_image_files([image], ())[0].content == content
