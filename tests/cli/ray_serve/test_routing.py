"""The parts of the Ray application that need no cluster."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from enginebox.cli.ray_serve import affinity
from enginebox.cli.ray_serve.affinity import Affinity, prefix_digests
from enginebox.cli.ray_serve.follow_ups import home_of_call
from enginebox.cli.ray_serve.local_server import LocalServer
from enginebox.cli.ray_serve.messages import Call
from enginebox.cli.ray_serve.metrics import join_metrics
from enginebox.cli.ray_serve.options import read_options
from enginebox.cli.settings.fields import Settings
from enginebox.runtime import EngineboxError
from enginebox.server.responses import ids

IDLE = {"a": 0, "b": 0, "c": 0}


def chat(*contents, **fields):
    messages = [{"role": "user", "content": content * 300} for content in contents]
    return prefix_digests(json.dumps({**fields, "messages": messages}).encode())


def test_digests_follow_the_prompt_alone():
    assert chat("x", "y")[: len(chat("x"))] == chat("x", seed=1, user="someone") != []
    assert not set(chat("x", "y")) & set(chat("z", "y"))


@pytest.mark.parametrize("body", [b"", b"[]", b'{"prompt": "short"}', b"\xff", b'{"prompt":' + b"[" * 99_999])
def test_a_body_with_no_long_prompt_has_no_digests(body):
    assert prefix_digests(body) == []


@pytest.mark.parametrize("field", ["input", "instructions", "system"])
def test_the_prompts_of_the_other_protocols_have_digests(field):
    assert prefix_digests(json.dumps({field: "x" * 300}).encode())


def test_only_a_call_that_needs_the_store_has_a_home(monkeypatch):
    monkeypatch.setenv(ids.REPLICA_VARIABLE, "a")
    response = ids.new_response_id()
    item = ids.item_id(response, "message", 12)

    def home(target="/v1/responses", **body):
        return home_of_call(Call("POST", target, [], json.dumps(body).encode()))

    assert {
        home(f"/v1/responses/{response}?stream=false"),
        home(f"/v1/responses/{response}/input_items"),
        home(input="Go on", previous_response_id=response),
        home(input=[{"role": "user", "id": "mine"}, {"type": "item_reference", "id": item}]),
        home(input=[{"id": item}]),
    } == {ids.home_named("a")}
    assert {
        home(input="Hi"),
        home(input=[{"role": "assistant", "id": item}, {"type": "reasoning", "id": item}]),
        home(input=7),
        home(previous_response_id="resp_theirs"),
        home("/v1/responses/"),
        home("/v1/messages", previous_response_id=response),
    } == {None}


def test_a_conversation_returns_to_the_replica_that_has_most_of_it():
    ranking = Affinity()
    for replica in IDLE:
        ranking.record(replica, chat("system", replica))
    assert [ranking.rank(IDLE, chat("system", replica, "more"), ())[0] for replica in IDLE] == list(IDLE)


def test_gateways_agree_on_a_new_prefix_and_spread_different_ones():
    choices = [Affinity().rank(IDLE, chat(str(number)), ())[0] for number in range(30)]
    backwards = dict(reversed(IDLE.items()))
    assert choices == [Affinity().rank(backwards, chat(str(number)), ())[0] for number in range(30)]
    assert set(choices) == set(IDLE)


@pytest.mark.parametrize(
    ("own", "other", "chosen"), [(4, 0, "a"), (5, 0, "b"), (125, 100, "a"), (126, 100, "b")]
)
def test_load_outweighs_the_cache(own, other, chosen):
    ranking = Affinity()
    ranking.record("a", chat("x"))
    assert ranking.rank({"a": own, "b": other}, chat("x"), ())[0] == chosen


def test_short_prompts_go_by_load_and_a_failed_replica_comes_last():
    assert Affinity().rank({"a": 2, "b": 1, "c": 0}, [], failed=["c"]) == ["b", "a", "c"]


def test_old_prompts_and_departed_replicas_are_forgotten(monkeypatch):
    monkeypatch.setattr(affinity, "_REMEMBERED_PIECES", len(chat("x")))
    first, second, third = Affinity().rank(IDLE, chat("x"), ())
    ranking = Affinity()
    ranking.record(second, chat("x"))
    ranking.record(third, chat("x"))
    assert ranking.rank(IDLE, chat("x"), ()) == [second, third, first]

    ranking.record(second, chat("y"))
    ranking.rank({first: 0, second: 0}, [], ())
    assert ranking.rank(IDLE, chat("x"), ()) == [first, second, third]


def test_metrics_keep_their_types_and_gain_a_replica_label():
    page = '# HELP n_total Count.\n# TYPE n_total counter\nn_total{{outcome="ok"}} {}\n'
    joined = join_metrics({"a": page.format(1), "b": page.format(2)}).decode()
    (family,) = text_string_to_metric_families(joined)
    assert family.type == "counter"
    assert [(sample.labels, sample.value) for sample in family.samples] == [
        ({"outcome": "ok", "replica": "a"}, 1),
        ({"outcome": "ok", "replica": "b"}, 2),
    ]


@pytest.fixture
def options(tmp_path):
    def options(yaml, **arguments):
        (tmp_path / "config.yaml").write_text(yaml)
        return read_options({"config": str(tmp_path / "config.yaml"), **arguments})

    return options


def test_resources_follow_the_file_unless_given(options):
    gpu = options("model: org/name\ntarget: tensorrt\n", num_replicas="3")
    assert (gpu.num_replicas, gpu.num_cpus, gpu.num_gpus) == (3, 1, 1)
    cpu = options("model: org/name\ntarget: cpu\nthreads: 6\n")
    assert (cpu.num_cpus, cpu.num_gpus) == (6, 0)
    assert options("model: org/name\n", num_gpus="0.5").num_gpus == 0.5
    for target, gpus in (("tensorrt", 4), ("cpu", 0)):
        ranks = options(f"model: org/name\ntarget: {target}\ntensor-parallel-size: 4\n")
        assert (ranks.num_cpus, ranks.num_gpus) == (4, gpus)


@pytest.mark.parametrize(
    ("yaml", "arguments", "words"),
    [
        ("model: org/name\n", {}, "needs a GPU"),
        ("model: org/name\n", {"num_gpus": 2}, "num_gpus is 2, but tensor-parallel-size is 1"),
        ("model: org/name\ntensor-parallel-size: 4\n", {"num_gpus": 1}, "num_gpus is 1, but .* is 4"),
        ("target: cpu\n", {}, "No model"),
        ("model: org/name\nssl-certfile: cert.pem\n", {}, "http_options"),
        ("model: org/name\n", {"replicas": 2}, "replicas: .*num_replicas"),
        ("model: org/name\n", {"num_replicas": "0"}, "num_replicas"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, yaml, arguments, words):
    with pytest.raises(EngineboxError, match=words):
        options(yaml, **arguments)


def test_a_server_that_cannot_start_tells_its_replica_why(tiny_bundle):
    server = LocalServer(Settings(model=str(tiny_bundle), max_model_len=999_999), "a")
    assert server.process.wait(120) == 1
    assert "--max-model-len is 999999" in server.why_it_ended()
