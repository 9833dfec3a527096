"""Too many requests, too much in one, and clients that stall or leave."""

import contextlib
import json

import pytest

from support.command import http_request, together, wait_for
from support.faults import LONG, SLOW_TO_TOKENISE, faulty_serving

ABORTED = 'enginebox_requests_total{outcome="aborted"}'
JSON_TYPE = {"content-type": "application/json"}
SLOTS, QUEUE = 4, 2


@pytest.fixture(scope="module")
def shared_server(tiny_bundle):
    limits = ("--max-num-seqs", SLOTS, "--max-queued-requests", QUEUE, "--kv-cache-tokens", 1024)
    with faulty_serving(tiny_bundle, *limits) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    wait_for(lambda: shared_server.load() == (0, 0, 0))
    assert shared_server.complete([5], max_tokens=1)["usage"]["completion_tokens"] == 1
    assert "ERROR" not in shared_server.log


@pytest.fixture(scope="module")
def impatient_server(tiny_bundle):
    with faulty_serving(tiny_bundle, "--client-timeout", 1) as server:
        yield server


def read_until_closed(client):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while data := client.recv(1 << 16):
            received += data
    return received


def test_a_burst_beyond_the_queue_is_refused_at_once_and_the_rest_is_served(server, background):
    with server.switches.on("hold"):
        futures = [background(server.post, "/v1/completions", **LONG) for _ in range(20)]
        wait_for(lambda: sum(future.done() for future in futures) == 20 - SLOTS - QUEUE)
        assert server.http.get("/health/ready").status_code == 200
    replies = [future.result() for future in futures]
    assert sorted(reply.status_code for reply in replies) == [200] * 6 + [429] * 14
    for reply in replies:
        if reply.status_code == 429:
            assert int(reply.headers["retry-after"]) > 0 and reply.json()["error"]["code"] == "queue_full"
    assert server.metric('enginebox_requests_refused_total{reason="queue_full"}') >= 14


def test_as_many_clients_as_there_is_room_for_are_never_refused(server):
    def client(_):
        return {server.post("/v1/completions", prompt=[5], max_tokens=3).status_code for _ in range(30)}

    assert together(client, range(SLOTS + QUEUE)) == [{200}] * (SLOTS + QUEUE)


def test_the_queue_is_bounded_when_few_requests_fill_the_batch(server, background):
    wide = {**LONG, "n": SLOTS, "max_tokens": 200}
    with server.switches.on("slow"):
        futures = [background(server.post, "/v1/completions", **wide) for _ in range(1 + QUEUE)]
        wait_for(lambda: server.load()[:2] == (1, QUEUE))
        # The server learns that the batch is full from a step that has left these requests waiting.
        steps = "enginebox_step_kv_cache_usage_ratio_count"
        so_far = server.metric(steps)
        wait_for(lambda: server.metric(steps) >= so_far + 2)
        assert server.post("/v1/completions", **wide).status_code == 429
    assert {future.result().status_code for future in futures} == {200}


def test_each_prompt_of_a_list_takes_a_place(server, background):
    with server.switches.on("slow"):
        batch = background(server.post, "/v1/completions", **{**LONG, "prompt": [[5]] * (SLOTS + QUEUE)})
        wait_for(lambda: sum(server.load()[:2]) == SLOTS + QUEUE)
        assert server.post("/v1/completions", **LONG).status_code == 429
    assert batch.result().status_code == 200


def test_large_bodies_are_tokenised_in_turn_and_count_towards_the_queue(server, background):
    def send_large():
        return background(server.post, "/v1/completions", prompt=SLOW_TO_TOKENISE, user="u" * 100_000)

    with server.switches.on("hold-tokenising"):
        futures = [send_large() for _ in range(3)]
        server.switches.wait_until_reached("hold-tokenising")
        assert server.stream("/v1/completions", prompt="Small ones pass")
        futures += [send_large() for _ in range(SLOTS + QUEUE)]
        wait_for(lambda: sum(future.done() for future in futures) == 3)
        assert (server.switches.folder / "tokenised").read_text() == "x"
    assert sorted(future.result().status_code for future in futures) == [200] * 6 + [429] * 3


def test_unfinished_uploads_take_no_place_but_their_bytes_are_bounded(server):
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {32 << 20}\r\n\r\n".encode()
    large = {"prompt": [5], "max_tokens": 1, "user": "u" * (9 << 20)}
    with contextlib.ExitStack() as clients:
        for _ in range(8):
            clients.enter_context(server.connect()).sendall(head + b'"' + b"a" * (31 << 20))
        assert server.complete([5], max_tokens=1)
        assert server.post("/v1/completions", **{**large, "user": "u" * (30 << 20)}).status_code == 429
    wait_for(lambda: server.post("/v1/completions", **large).status_code == 200)


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_hang_up_free_their_blocks_and_places(server, stream):
    aborted = server.metric(ABORTED)
    with server.switches.on("slow"):
        with contextlib.ExitStack() as clients:
            for _ in range(SLOTS + QUEUE):
                clients.enter_context(server.connect()).sendall(
                    http_request("/v1/completions", **LONG, stream=stream)
                )
            wait_for(lambda: server.load()[:2] == (SLOTS, QUEUE))
            assert server.load()[2] > 0
        wait_for(lambda: server.load() == (0, 0, 0), seconds=15)
    wait_for(lambda: server.metric(ABORTED) == aborted + SLOTS + QUEUE)


def test_a_stop_string_frees_its_request_s_blocks_and_place(server):
    first_text = server.complete(**{**LONG, "max_tokens": 4})["choices"][0]["text"]
    with server.switches.on("slow"):
        assert server.complete(**LONG, stop=first_text[0])["choices"][0]["finish_reason"] == "stop"
        wait_for(lambda: server.load() == (0, 0, 0), seconds=15)


def test_a_client_that_stops_reading_is_dropped_and_a_waiting_one_is_not(impatient_server, background):
    server = impatient_server
    with server.switches.on("slow"), server.connect(receive_buffer=2048) as client:
        patient = background(server.complete, **LONG)
        client.sendall(http_request("/v1/completions", **LONG, stream=True, n=4, logprobs=5))
        wait_for(lambda: server.metric(ABORTED) == 1)
        wait_for(lambda: server.load()[0] == 1)
    assert patient.result()["usage"]["completion_tokens"] == LONG["max_tokens"]
    assert server.load() == (0, 0, 0)


@pytest.mark.parametrize("length", [0, 30, -1])
def test_a_client_that_stops_sending_is_dropped(impatient_server, length):
    with impatient_server.connect() as client:
        client.sendall(http_request("/v1/completions", **LONG)[:length])
        assert read_until_closed(client) == b""


def test_an_offer_of_http2_is_declined_and_the_request_is_served(server):
    """Java's HttpClient makes it by default."""
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    body = json.dumps({"prompt": [5], "max_tokens": 2, "ignore_eos": True}).encode()
    for content in (body, iter([body[:9], body[9:]])):
        reply = server.http.post("/v1/completions", content=content, headers={**JSON_TYPE, **offer})
        assert reply.status_code == 200 and reply.json()["usage"]["completion_tokens"] == 2
    with server.connect() as client:  # head and body in one packet
        offering = b"Connection: upgrade\r\nUpgrade: h2c\r\nHost:"
        client.sendall(http_request("/v1/completions", prompt=[5]).replace(b"Host:", offering))
        assert client.recv(1 << 16).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("version, connection", [(b"1.1", b"Upgrade, close"), (b"1.0", b"Upgrade")])
def test_an_offer_on_a_connection_that_will_close_is_answered(server, version, connection):
    offering = b"HTTP/%s\r\nConnection: %s\r\nUpgrade: h2c" % (version, connection)
    for request in (http_request("/v1/completions", prompt=[5]), b"GET /health HTTP/1.1\r\n\r\n"):
        with server.connect() as client:
            client.sendall(request.replace(b"HTTP/1.1", offering))
            assert read_until_closed(client).startswith(b"HTTP/1.1 200")


def test_endless_headers_are_cut_off(server):
    with server.connect() as client, pytest.raises(ConnectionError):
        client.sendall(b"GET /health HTTP/1.1\r\nX-Padding: " + b"a" * (64 << 20))


def test_a_body_too_large_is_refused_before_it_is_sent(server):
    with server.connect() as client:
        client.sendall(
            b"POST /v1/completions HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 33554433\r\n\r\n"
        )
        assert client.recv(1 << 16).startswith(b"HTTP/1.1 413")


def test_a_body_of_undeclared_length_is_measured(server):
    pieces = (b" " * (1 << 20) for _ in range(33))
    reply = server.http.post("/v1/completions", content=pieces, headers=JSON_TYPE)
    assert reply.status_code == 413 and "32 MB" in reply.json()["error"]["message"]


BAD_BODIES = {
    "nested": b"[" * 100_000,
    "values": b'{"prompt": [' + b"1," * 2_000_000 + b"1]}",
    "objects": b'{"prompt": [' + b"[]," * 100_000 + b"[]]}",
    "digits": b'{"seed": ' + b"9" * 5000 + b"}",
    "UTF-8": json.dumps(LONG).encode("utf-16"),
    "not valid JSON": b'{"prompt": ',
    "context length": json.dumps({"prompt": "a" * (31 << 20)}).encode(),
}


@pytest.mark.parametrize("reason", BAD_BODIES)
def test_a_bad_body_gets_an_openai_error(server, reason):
    reply = server.http.post("/v1/completions", content=BAD_BODIES[reason], headers=JSON_TYPE)
    error = reply.json()["error"]
    assert reply.status_code == 400 and set(error) == {"message", "type", "param", "code"}
    assert reason in error["message"]


@pytest.mark.parametrize("method, path, status", [("GET", "/nowhere", 404), ("PUT", "/v1/completions", 405)])
def test_a_wrong_route_gets_an_openai_error(server, method, path, status):
    reply = server.http.request(method, path)
    assert reply.status_code == status and path in reply.json()["error"]["message"]
