"""One request fails alone."""

import pytest

from support import faults
from support.command import wait_for
from support.faults import LONG, error_of, faulty_serving

TEMPLATE = "{% for m in messages %}{{ 1 // (m.content != 'divide') }}{{ m.content }}{% endfor %}"
FAULTS = {
    "adding": {"seed": faults.BREAKS_ADDING},
    "step": {"prompt": faults.BREAKS_STEPS},
    "detokenising": {"seed": faults.BREAKS_DETOKENISING},
    "writing": {"seed": faults.BREAKS_WRITING},
}


@pytest.fixture(scope="module")
def server(tiny_bundle):
    with faulty_serving(tiny_bundle, "--chat-template", TEMPLATE) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_ends_its_request_and_spares_the_batch(server, background, fault, stream):
    alone = server.complete(**LONG)["choices"][0]["text"]
    failures = server.metric('enginebox_requests_total{outcome="failed"}')
    with server.switches.on("slow"):
        bystander = background(server.complete, **LONG)
        wait_for(lambda: server.load()[0] == 1)
        body = {"prompt": [5], "max_tokens": 3, "n": 2, "stream": stream, **FAULTS[fault]}
        reply = server.post("/v1/completions", **body)
        assert not bystander.done()

    assert error_of(reply)
    assert bystander.result()["choices"][0]["text"] == alone
    wait_for(lambda: server.load() == (0, 0, 0))
    assert server.metric('enginebox_requests_total{outcome="failed"}') == failures + 1
    assert server.http.get("/health").status_code == 200


def test_a_template_that_raises_refuses_that_request(server):
    reply = server.post("/v1/chat/completions", messages=[{"role": "user", "content": "divide"}])
    assert reply.status_code == 400 and "template" in reply.json()["error"]["message"]
    assert server.chat("add", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_an_unforeseen_fault_is_logged_by_id_and_place_but_without_the_prompt(server):
    reply = server.post("/v1/completions", prompt=f"{faults.BREAKS_TOKENISING} secrets")
    assert reply.status_code == 500 and "KeyError" in error_of(reply)
    wait_for(lambda: f"{reply.headers['x-request-id']} failed with KeyError" in server.log)
    assert "faulty_command.py" in server.log and "secrets" not in server.log
    assert server.complete("Hi", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_a_failed_step_on_a_sound_device_leaves_the_server_serving(server):
    with server.switches.on("fail-steps"):
        assert error_of(server.post("/v1/completions", **LONG))
    assert server.complete(**LONG)["usage"]["completion_tokens"] == LONG["max_tokens"]
    assert server.load() == (0, 0, 0)
