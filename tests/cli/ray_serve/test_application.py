"""Two replicas on a real local Ray."""

import http.client
import json
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from enginebox.export import export
from enginebox.runtime import LLM, SamplingParams

from support.checkpoints import save_checkpoint
from support.command import wait_for
from support.ray_cluster import ray_cluster

pytest.importorskip("ray.serve")

KEY = "open-sesame"
ENDLESS = {"model": "m", "prompt": "The tide", "max_tokens": 60_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """With room for a reply that outlasts any test."""
    folder = tmp_path_factory.mktemp("ray")
    save_checkpoint(folder / "checkpoint", max_position_embeddings=65_536)
    return export(folder / "checkpoint", folder / "bundle")


@pytest.fixture(scope="module")
def cluster(bundle):
    config = bundle.parent / "enginebox.yaml"
    config.write_text(
        f"model: ./bundle\nserved-model-name: m\napi-key: [spare, {KEY}]\nkv-cache-tokens: 131072\n"
        "trust-remote-code: true\ndefault-chat-template-kwargs: {enable_thinking: false}\n"
    )
    with ray_cluster(config=str(config), num_replicas=2) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        wait_for(lambda: len(replicas(server)) == 2)
        yield server


def replicas(cluster):
    return set(re.findall(r'replica="(\w+)"', cluster.http.get("/metrics").text))


def aborted(cluster):
    counts = re.findall(
        r'^enginebox_requests_total{outcome="aborted".*} (.+)', cluster.http.get("/metrics").text, re.M
    )
    return sum(map(float, counts))


def replica_for(cluster, prompt):
    reply = cluster.post("/v1/completions", prompt=prompt, max_tokens=2)
    assert reply.status_code == 200, reply.text
    return reply.headers["x-enginebox-replica"]


def family(process):
    """The process and all below it, as (id, parent's id, command line)."""
    everyone = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            parent = int((folder / "stat").read_text().rpartition(")")[2].split()[1])
            everyone.append((int(folder.name), parent, (folder / "cmdline").read_bytes()))
        except OSError:
            continue
    members, ids = [], {process}
    while children := [row for row in everyone if row[1] in ids]:
        members += children
        ids = {row[0] for row in children}
    return members


def processes_of(cluster, replica):
    """Its actor and its server. Ray puts the replica's name in the name of the actor's log."""
    for server, actor, command in family(cluster.process.pid):
        if b"local_server" in command:
            open_files = [os.path.realpath(link) for link in Path(f"/proc/{actor}/fd").iterdir()]
            if any(replica in file for file in open_files):
                return {"actor": actor, "server": server}
    raise AssertionError(f"replica {replica} has no processes")


def test_whole_and_streamed_replies_equal_the_python_apis(cluster, bundle):
    with LLM(bundle, kv_cache_tokens=256, threads=1) as llm:
        (expected,) = llm.generate("The tide", SamplingParams(max_tokens=40, temperature=0, ignore_eos=True))
    body = {"prompt": "The tide", "max_tokens": 40, "ignore_eos": True}

    assert cluster.complete(**body)["choices"][0]["text"] == expected.text
    chunks = cluster.stream("/v1/completions", **body)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected.text
    lines = cluster.post("/generate", **body, temperature=0, stream=True)
    assert "content-length" not in lines.headers
    assert json.loads(lines.text.splitlines()[-1]) == {"text": ["The tide" + expected.text]}


def test_the_servers_own_checks_and_errors_come_through(cluster):
    assert cluster.http.get("/health").status_code == 200
    assert cluster.http.get("/v1/models", headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert cluster.http.get("/v1/models/m").json()["id"] == "m"

    reply = cluster.post("/v1/completions", prompt="a", top_p=7)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "top_p")
    assert len(reply.headers.get_list("x-request-id")) == 1
    untyped = cluster.http.post("/v1/completions", content='{"prompt": "a", "max_tokens": 1, "trace": 1}')
    assert (untyped.status_code, untyped.headers["x-enginebox-ignored"]) == (200, "trace")
    json_type = {"Content-Type": "application/json"}
    assert cluster.http.post("/v1/completions", content=b"[" * 50_000, headers=json_type).status_code == 400
    assert cluster.http.post("/v1/completions", content=bytes(33 << 20), headers=json_type).status_code == 413
    assert KEY not in cluster.log
    assert cluster.metric("enginebox_requests_refused_total") >= 2


def test_vllms_metrics_name_the_model_and_the_replica(cluster):
    gauge = r'^vllm:num_requests_waiting{engine="0",model_name="m",replica="(\w+)"}'
    assert set(re.findall(gauge, cluster.http.get("/metrics").text, re.M)) == replicas(cluster)


def test_requests_with_a_shared_prefix_meet_on_one_replica(cluster):
    used = set()
    for document in range(24):  # all on one replica by chance: once in eight million runs
        prefix = f"Chapter {document}. " + "The boats go out before the light. " * 8
        (replica,) = {replica_for(cluster, f"{prefix} Question {number}?") for number in range(2)}
        used.add(replica)
    assert len(used) == 2


def test_a_follow_up_finds_the_replica_that_stored_its_response(cluster):
    for number in range(6):  # short prompts go to either replica
        first = cluster.post("/v1/responses", input=f"Tide {number}", max_output_tokens=2)
        made = first.json()
        reference = {"type": "item_reference", "id": made["output"][0]["id"]}
        follow_ups = [
            cluster.post("/v1/responses", input="And?", previous_response_id=made["id"], max_output_tokens=1),
            cluster.post("/v1/responses", input=[reference], max_output_tokens=1),
            cluster.http.delete(f"/v1/responses/{made['id']}"),
        ]
        answers = {(reply.status_code, reply.headers["x-enginebox-replica"]) for reply in follow_ups}
        assert answers == {(200, first.headers["x-enginebox-replica"])}
    of_no_replica = cluster.post("/v1/responses", input="And?", previous_response_id="resp_" + "0" * 40)
    assert of_no_replica.json()["error"]["code"] == "previous_response_not_found"


@pytest.mark.parametrize("streamed", [True, False])
def test_a_client_that_hangs_up_frees_its_blocks(cluster, streamed):
    body = json.dumps({**ENDLESS, "stream": streamed})
    connection = http.client.HTTPConnection(cluster.url.removeprefix("http://"), timeout=60)
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
    before = aborted(cluster)
    connection.request("POST", "/v1/completions", body, headers)
    wait_for(lambda: cluster.metric("enginebox_requests_running") == 1)

    connection.close()
    wait_for(lambda: aborted(cluster) == before + 1)
    wait_for(lambda: cluster.metric("enginebox_kv_cache_usage_ratio") == 0)


@pytest.mark.parametrize("victim", ["actor", "server"])
def test_a_replica_killed_under_load_fails_no_new_request_and_returns(cluster, victim):
    served, enough = [], threading.Event()

    def keep_asking(client):
        for number in range(2000):
            served.append(replica_for(cluster, f"{client} {number} " + "The gulls follow. " * 8))
            if enough.wait(0.5):
                return

    before = replicas(cluster)
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking, client) for client in range(4)]
        try:
            wait_for(lambda: set(served) == before, seconds=120)
            with cluster.http.stream("POST", "/v1/completions", json={**ENDLESS, "stream": True}) as stream:
                lines = filter(None, stream.iter_lines())
                assert "choices" in next(lines)  # long before the reply's end, so nothing buffers it
                doomed = processes_of(cluster, stream.headers["x-enginebox-replica"])
                os.kill(doomed[victim], signal.SIGKILL)
                *_, error, done = lines
            assert "stopped" in json.loads(error.removeprefix("data: "))["error"]["message"]
            assert done == "data: [DONE]"
            wait_for(lambda: set(served) - before or any(client.done() for client in clients), seconds=240)
        finally:
            enough.set()
    for client in clients:
        client.result()

    wait_for(lambda: len(replicas(cluster)) == 2)
    assert len(replicas(cluster) & before) == 1
    for process in doomed.values():
        wait_for(lambda process=process: not is_running(process))


def is_running(process):
    try:
        return bool(Path(f"/proc/{process}/cmdline").read_bytes())  # empty for a zombie
    except OSError:
        return False
