"""What the tests of the Responses and Messages protocols share."""

import itertools
import json

import jsonschema
import pytest

KEY = "open-sesame"
THOUGHT_TEXT_AND_CALLS = (
    '<think>Hm, é</think>One moment.<tool_call>{"name": "clock", "arguments": {"zone": "UTC"}}</tool_call>'
    '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
)


def saying(text):
    """The fields that make the model write `text`."""
    pytest.importorskip("llguidance")
    return {"structured_outputs": {"choice": [text]}}


def named_events_of(server, reply):
    """A stream's events. Each must be named after its type, and be as /openapi.json describes it."""
    assert reply.status_code == 200, reply.text
    described = server.document["paths"][reply.request.url.path]["post"]["responses"]["200"]
    schema = described["content"]["text/event-stream"]["schema"]["properties"]["data"]["contentSchema"]
    validator = jsonschema.Draft202012Validator({**schema, "components": server.document["components"]})
    events = []
    for lines in reply.text.split("\n\n")[:-1]:
        if not lines.startswith(":"):
            name, data = lines.split("\n")
            events.append(json.loads(data[len("data: ") :]))
            assert name == f"event: {events[-1]['type']}"
    for event in {event["type"]: event for event in events}.values():
        validator.validate(event)
    return events


def without_repeats(names):
    return [name for name, _ in itertools.groupby(names)]
