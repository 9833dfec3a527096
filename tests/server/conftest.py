from concurrent.futures import ThreadPoolExecutor

import pytest

from support.agents import KEY
from support.faults import faulty_serving
from support.tool_templates import TOOL_TEMPLATES


@pytest.fixture
def background():
    """`background(function, ...)` starts it on a thread, and returns its future."""
    with ThreadPoolExecutor(32) as pool:
        yield pool.submit


@pytest.fixture(scope="session")
def agent_server(tiny_bundle):
    """For the tests of the Responses and Messages protocols. It has room for one request at a time."""
    flags = ["--api-key", KEY, "--max-num-seqs", 1, "--max-queued-requests", 0, "--response-store-mb", 1]
    flags += ["--chat-template", TOOL_TEMPLATES["hermes"]]  # its prompts leave room for a reply
    with faulty_serving(
        tiny_bundle, *flags, env={"FAULT_BODY_BUDGET": "8000000"}, headers={"x-api-key": KEY}
    ) as server:
        server.document = server.http.get("/openapi.json").json()
        yield server
