"""Replies, stream chunks and errors are as /openapi.json describes them."""

import itertools
import json

import jsonschema
import pytest

from support.command import serving
from support.faults import events_of

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
CLOCK = {"type": "function", "function": {"name": "clock"}}


@pytest.fixture(scope="module")
def server(tiny_bundle):
    with serving(tiny_bundle, "--threads", 1) as started:
        started.document = started.http.get("/openapi.json").json()
        for schema in started.document["components"]["schemas"].values():
            schema["additionalProperties"] = False  # so that a field which is not described fails
        yield started


def check(server, route, reply, status="200"):
    """Returns the body, or a stream's events."""
    assert str(reply.status_code)[0] == status[0], reply.text
    media_type = reply.headers["content-type"].partition(";")[0]
    described = server.document["paths"][route][reply.request.method.lower()]["responses"][status]
    schema = described["content"][media_type]["schema"]
    bodies = events_of(reply) if media_type == "text/event-stream" else [reply.json()]
    if media_type == "text/event-stream":
        done, data = schema["properties"]["data"]["anyOf"]
        assert done == {"const": "[DONE]"}
        schema = data["contentSchema"]
    validator = jsonschema.Draft202012Validator({**schema, "components": server.document["components"]})
    for body in bodies:
        validator.validate(body)
    assert not validator.is_valid({}) and not validator.is_valid({**bodies[0], "surprise": 1})
    return bodies


@pytest.mark.parametrize(
    ("route", "body", "logprobs"),
    [
        (CHAT, {"messages": HI}, {"logprobs": True, "top_logprobs": 2}),
        (TEXT, {"prompt": ["The", "港"], "echo": True}, {"logprobs": 2}),
    ],
)
def test_generations(server, route, body, logprobs):
    streams = [{}, {"stream": True}, {"stream": True, "stream_options": {"include_usage": True}}]
    for stream, extra in itertools.product(streams, [{}, {**logprobs, "return_token_ids": True, "n": 2}]):
        check(server, route, server.post(route, **body, **stream, **extra, max_tokens=3))


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_tool_calls(server, stream):
    pytest.importorskip("llguidance")
    text = '<think>Hm</think><tool_call>{"name": "clock", "arguments": {"a": 1}}</tool_call>'
    ask = {"messages": HI, "tools": [CLOCK], "structured_outputs": {"choice": [text]}, "stream": stream}
    sent = json.dumps(check(server, CHAT, server.post(CHAT, **ask)))
    assert '"reasoning_content"' in sent and '"name": "clock"' in sent


def test_the_other_routes(server):
    check(server, "/generate", server.post("/generate", prompt="The"))
    for with_strings in (False, True):
        check(server, "/tokenize", server.post("/tokenize", prompt="The", return_token_strs=with_strings))
    check(server, "/detokenize", server.post("/detokenize", tokens=[5]))
    check(server, "/v1/models", server.http.get("/v1/models"))
    check(server, "/v1/models/{name}", server.http.get("/v1/models/m"))


def test_errors(server):
    check(server, CHAT, server.post(CHAT, messages=[]), "4XX")
    check(server, "/v1/models/{name}", server.http.get("/v1/models/other"), "4XX")
