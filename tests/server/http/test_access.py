"""The key, TLS, CORS and the log."""

import json
import logging
import re
import shutil
import ssl
import subprocess

import httpx
import pytest

from enginebox.runtime.util.logs import _JsonFormatter, _TextFormatter

from support.command import assert_refused, run, serving, wait_for

KEY = "s3cret-key"
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def server(tiny_bundle):
    options = {"env": {"ENGINEBOX_API_KEY": KEY}, "headers": {"Authorization": f"Bearer {KEY}"}}
    with serving(tiny_bundle, "--allowed-origins", ORIGIN, **options) as server:
        yield server


@pytest.fixture(scope="module")
def stranger(server):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client:
        yield client


def test_the_key_guards_every_route_but_health_and_metrics(server, stranger):
    documented = server.http.get("/openapi.json").json()["paths"]
    assert "/v1/completions" in documented
    for path in [*documented, "/", "/openapi.json", "/nowhere", "/health/", "/health/%2e%2e/v1/models"]:
        for method in ("GET", "POST", "DELETE", "OPTIONS"):
            reply = stranger.request(method, path)
            assert reply.status_code == 401, (method, path)
            if path.startswith("/v1/messages"):
                assert reply.json()["error"]["type"] == "authentication_error"
            else:
                assert reply.json()["error"]["code"] == "invalid_api_key"
            assert reply.headers["www-authenticate"] == "Bearer"
    for path in ("/health", "/health/ready", "/metrics"):
        assert stranger.get(path).status_code == stranger.head(path).status_code == 200


@pytest.mark.parametrize(
    "value",
    [
        KEY,
        "Bearer",
        f"Basic {KEY}",
        f"Bearer {KEY}x",
        f"Bearer {KEY[:-1]}",
        f"Bearer {KEY.upper()}",
        "Bearer é",
    ],
)
def test_a_near_miss_is_no_key(stranger, value):
    assert stranger.get("/v1/models", headers={"Authorization": value.encode()}).status_code == 401
    assert stranger.get("/v1/models", headers={"x-api-key": value.encode()}).is_success == (value == KEY)


def test_the_scheme_is_read_in_any_case(stranger):
    assert stranger.get("/v1/models", headers={"Authorization": f"bearer {KEY}"}).status_code == 200


def test_only_the_named_origins_are_allowed(server, stranger):
    def preflight(origin):
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        return stranger.options("/v1/completions", headers={"Origin": origin, **asking})

    assert preflight(ORIGIN).status_code == 200
    assert "access-control-allow-origin" not in preflight("https://other.example").headers
    for client in (server.http, stranger):  # a page must be able to read a refusal too
        reply = client.post(
            "/v1/completions", json={"prompt": [5], "stream": True}, headers={"Origin": ORIGIN}
        )
        assert reply.headers.get_list("access-control-allow-origin") == [ORIGIN]
        assert {"Retry-After", "X-Request-Id", "x-enginebox-ignored"} <= set(
            reply.headers["access-control-expose-headers"].split(", ")
        )


def test_the_log_has_ids_and_no_prompts_or_keys(server, stranger):
    stranger.get(f"/v1/models?key={KEY}", headers={"Authorization": "Bearer wrong-key"})
    server.post("/v1/completions", prompt="private words", model="private model")
    server.post("/v1/completions", prompt="private words", made_up_field="private", temperature="private")
    body = {"prompt": "private words", "max_tokens": 2, "ignore_eos": True}
    reply = server.http.post("/v1/completions", json=body, headers={"X-Request-Id": "trace-7"})

    assert reply.headers["x-request-id"] == "trace-7"
    line = (
        rf"trace-7 POST /v1/completions 200 \S+ {reply.json()['id']} finished: \d+ prompt tokens, 2 generated"
    )
    wait_for(lambda: re.search(line, server.log))
    for secret in (KEY, "wrong-key", "private"):
        assert secret not in server.log


def test_a_request_cannot_forge_a_log_line_or_a_header(server):
    path = "/v1/models/x%0d%0aSet-Cookie:%20forged%0a2030-01-01%2000:00:00%20ERROR%1b[2J%e2%80%a8"
    reply = server.http.get(path, headers={"X-Request-Id": "one 200 forged\tid"})
    request_id = reply.headers["x-request-id"]
    assert reply.status_code == 404 and "set-cookie" not in reply.headers
    assert re.fullmatch("req-[0-9a-f]+", request_id)
    wait_for(lambda: request_id in server.log)
    (line,) = [line for line in server.log.splitlines() if "forged" in line]
    assert line.isprintable() and line.split()[3:5] == [request_id, "GET"] and line.split()[6] == "404"


def test_no_text_in_a_record_reaches_the_margin():
    record = logging.makeLogRecord({"msg": "one\ntwo\rthree\u2028four\x1b[A"})
    assert _TextFormatter().format(record).splitlines() == ["one", r"    two\rthree\u2028four\x1b[A"]
    line = _JsonFormatter().format(record)
    assert line.isprintable() and json.loads(line)["message"] == record.msg


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_with_no_cors_and_no_request_log(tiny_bundle, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    assert_refused(run("serve", tiny_bundle, "--ssl-certfile", certificate), "certificate.pem", "private key")
    assert_refused(run("serve", tiny_bundle, "--ssl-keyfile", key), "--ssl-certfile")

    flags = ("--ssl-certfile", certificate, "--ssl-keyfile", key, "--disable-log-requests")
    with serving(tiny_bundle, *flags, verify=ssl.create_default_context(cafile=certificate)) as server:
        assert server.url.startswith("https://")
        assert server.stream("/v1/completions", prompt=[5], max_tokens=4)[-1]["choices"][0]["finish_reason"]
        assert (
            "access-control-allow-origin"
            not in server.http.get("/v1/models", headers={"Origin": ORIGIN}).headers
        )
        with pytest.raises(httpx.TransportError):
            server.http.get(server.url.replace("https", "http") + "/health")
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "/v1/completions" not in server.log and "Traceback" not in server.log
