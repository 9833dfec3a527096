"""What one request costs is bounded, and is not paid by the others."""

import contextlib
import json
import socket
from types import SimpleNamespace

import msgspec
import pytest

from enginebox.runtime import RequestError, SamplingParams
from enginebox.runtime.protocol import Abort
from enginebox.server import request_limits
from enginebox.server.engine.wire import frame
from enginebox.server.engine.worker import Link
from enginebox.server.http.reply_writer import json_list

from support.command import wait_for
from support.faults import LONG, SLOW_TO_TOKENISE, SLOW_TO_VALIDATE, SLOW_TO_WRITE, events_of, faulty_serving

COMPLETIONS = "/v1/completions"
PADDING = "u" * 100_000


@pytest.fixture(scope="module")
def server(tiny_bundle):
    with faulty_serving(tiny_bundle, "--max-num-seqs", 128, "--kv-cache-tokens", 4096) as server:
        yield server
        assert "ERROR" not in server.log


@contextlib.contextmanager
def held_at(server, switch):
    with server.switches.on(switch):
        yield lambda: server.switches.wait_until_reached(switch)
    wait_for(lambda: server.load() == (0, 0, 0))
    (server.switches.folder / f"reached-{switch}").unlink()


@pytest.mark.parametrize(
    "path, body",
    [
        (COMPLETIONS, {"prompt": [5]}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Go."}]}),
    ],
)
def test_a_silent_stream_sends_comments_and_then_its_reply(server, path, body):
    body = {**body, "max_tokens": 2, "stream": True}
    with contextlib.ExitStack() as stack:
        with server.switches.on("hold"):
            lines = stack.enter_context(server.http.stream("POST", path, json=body)).iter_lines()
            for _ in range(2):
                assert next(line for line in lines if line.startswith(":")) == ": keep-alive"
        *_, last, done = [line for line in lines if line.startswith("data: ")]
    assert json.loads(last[6:])["choices"][0]["finish_reason"] and done == "data: [DONE]"


@pytest.mark.parametrize("stream", [False, True])
def test_others_are_served_while_a_large_reply_is_written(server, background, stream):
    body = {"prompt": list(range(3, 203)), "echo": True, "logprobs": 20, "max_tokens": 1, "n": 2}
    with held_at(server, "hold-writing") as reached:
        large = background(server.post, COMPLETIONS, **body, seed=SLOW_TO_WRITE, stream=stream)
        reached()
        assert server.stream(COMPLETIONS, prompt=[5], max_tokens=2)
    replies = events_of(large.result()) if stream else [large.result().json()]
    lengths = [
        len(each) for reply in replies for choice in reply["choices"] for each in choice["logprobs"].values()
    ]
    assert lengths == [201] * 8


def test_others_are_served_while_a_large_body_is_validated(server, background):
    with held_at(server, "hold-validating") as reached:
        large = background(server.complete, [5], stop=[SLOW_TO_VALIDATE], user=PADDING)
        reached()
        assert server.stream(COMPLETIONS, prompt=[5], max_tokens=2)
    assert large.result()["choices"]


@pytest.mark.parametrize(
    "fault", [{"n": "many"}, {"temprature": 1}, {"prompt": None}, {"stream_options": {"include_usge": 1}}]
)
def test_a_large_body_is_refused_in_the_same_words(server, fault):
    small, large = (server.post(COMPLETIONS, **{**LONG, **fault}, user=user) for user in ("u", PADDING))
    assert (large.status_code, large.json()) == (400, small.json())


def test_slow_constrained_requests_leave_threads_for_plain_ones(server, background):
    pytest.importorskip("llguidance")
    with held_at(server, "hold-tokenising") as reached:
        body = {"prompt": SLOW_TO_TOKENISE, "structured_outputs": {"choice": ["a"]}}
        slow = [background(server.ok, COMPLETIONS, **body) for _ in range(8)]
        reached()
        wait_for(lambda: len((server.switches.folder / "tokenised").read_text()) >= 4)
        assert server.complete("Plain", max_tokens=1)
        assert len((server.switches.folder / "tokenised").read_text()) == 4
    assert all(reply.result() for reply in slow)


@pytest.mark.parametrize(
    "body, field",
    [
        ({"prompt": [[5]] * 2048, "stop_token_ids": [7] * 500_000}, "stop_token_ids"),
        ({"prompt": [[5]] * 16, "n": 128, "logit_bias": dict.fromkeys(range(300), 1)}, "logit_bias"),
        ({"prompt": [[5] * 200] * 16, "n": 128, "echo": True, "logprobs": 20}, "logprobs"),
        ({"prompt": [5], "cache_salt": PADDING}, "cache_salt"),
    ],
)
def test_what_prompts_and_choices_multiply_is_limited(server, body, field):
    reply = server.post(COMPLETIONS, **body, max_tokens=1)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


@pytest.mark.parametrize(
    "length, grammar, said",
    [(40_000, None, "return_token_ids"), (1, "x" * 250_000, "grammar")],
    ids=["ids", "grammar"],
)
def test_repeated_ids_and_grammars_are_limited(length, grammar, said):
    meter = request_limits.RepetitionMeter(SamplingParams(), returns_prompt_ids=True)
    job = SimpleNamespace(prompt=[5] * length, n=1, grammar=grammar)
    meter.add(job)
    with pytest.raises(RequestError, match=said):
        for _ in range(request_limits.MAX_CHOICES):
            meter.add(job)


def test_many_prompts_all_get_their_replies(server):
    reply = server.complete([[5, 3 + number % 200] for number in range(1000)], max_tokens=1)
    assert [choice["index"] for choice in reply["choices"]] == list(range(1000))


def test_the_engine_takes_commands_in_order_and_steps_between_them():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b"".join(frame(Abort(job)) for job in range(4)))
        link = Link(ours)
        assert list(link.receive(wait=False, seconds=-1)) == [Abort(0)]
        assert list(link.receive(wait=True, seconds=600)) == [Abort(1), Abort(2), Abort(3)]


@pytest.mark.parametrize("length", [0, 1, 64, 65, 128, 200])
def test_a_list_is_the_same_in_pieces(length):
    assert json.loads(msgspec.json.encode(json_list(str, range(length)))) == list(map(str, range(length)))
