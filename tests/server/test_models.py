"""Several models behind one port."""

import os
import re
import signal

import pytest

from support.command import Server, started, wait_for


@pytest.fixture(scope="module")
def server(tiny_bundle, tmp_path_factory):
    file = tmp_path_factory.mktemp("models") / "models.yaml"
    file.write_text(
        f"""
port: 0
threads: 1
max-model-len: 64
models:
  - model: {tiny_bundle}
    served-model-name: [m, first]
  - model: {tiny_bundle}
    served-model-name: second
    max-model-len: 128
    max-num-seqs: 1
    max-queued-requests: 0
    chat-template: "{{{{ messages[0].content }}}}"
"""
    )
    with started("serve", "--config", file) as (process, log_file):
        running = Server(process, log_file)
        with running.http:
            yield running


def engine_pids(server):
    with open(f"/proc/{server.process.pid}/task/{server.process.pid}/children") as children:
        return sorted(map(int, children.read().split()))


def test_each_has_its_own_settings_and_metrics(server):
    listed = {model["id"]: model["max_model_len"] for model in server.http.get("/v1/models").json()["data"]}
    assert listed == {"m": 64, "first": 64, "second": 128}
    assert server.post("/v1/completions", prompt=[5] * 100).status_code == 400
    assert server.complete([5] * 100, model="second")["model"] == "second"
    assert server.complete([5] * 7, model=None)["model"] == "m"
    messages = [{"role": "user", "content": "The"}]
    assert server.ok("/tokenize", model="second", messages=messages)["count"] < 4
    assert "m, first, second" in server.post("/v1/completions", model="third", prompt="The").text

    page = server.http.get("/metrics").text
    counted = re.findall(r'^enginebox_prompt_tokens_total\{model_name="(.+)"\} (.+)$', page, re.MULTILINE)
    assert counted == [("m", "7.0"), ("second", "100.0")]
    assert page.count("# TYPE enginebox_requests_running") == 1


def test_a_full_queue_and_a_dead_engine_are_named(server, background):
    second = engine_pids(server)[1]
    os.kill(second, signal.SIGSTOP)
    asked = [background(server.post, "/v1/completions", model="second", prompt="The") for _ in range(2)]
    refused = wait_for(lambda: [reply for reply in asked if reply.done()])[0]
    assert refused.result().status_code == 429 and "queue of second" in refused.result().text
    assert server.complete("The")["choices"]

    os.kill(second, signal.SIGKILL)
    assert sorted(reply.result().status_code for reply in asked) == [429, 503]
    assert server.process.wait(30) == 1 and "second: The engine process was killed" in server.log
