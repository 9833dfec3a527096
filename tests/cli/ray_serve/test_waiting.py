"""The gateway and the router while replicas are slow to answer, with test doubles for Ray's handles."""

import asyncio
from types import SimpleNamespace

import pytest

pytest.importorskip("ray.serve")

from ray.serve._private.common import DeploymentHandleSource, DeploymentID
from ray.serve.request_router import ReplicaID
from starlette.requests import Request

from enginebox.cli.ray_serve import gateway, router
from enginebox.cli.ray_serve.messages import Head

DEPLOYMENT = DeploymentID("Replica")


class QueuedReply:
    """Is both the handle of the replicas and the reply that it gives."""

    def __init__(self, *items):
        self.items = list(items)
        self.routed = asyncio.Event()
        self.cancelled = asyncio.Event()
        self.cancel = self.cancelled.set

    def remote(self, *_, **__):
        return self

    options = __aiter__ = remote

    async def __anext__(self):
        await self.routed.wait()
        if not self.items:
            raise StopAsyncIteration
        return self.items.pop(0)


async def waiting_stream(reply, path=b"/v1/completions"):
    async def receive():
        return {"type": "http.request", "body": b'{"prompt": "a", "stream": true}'}

    scope = {"type": "http", "method": "POST", "raw_path": path, "root_path": ""}
    response = await gateway.Gateway(reply)(Request({**scope, "query_string": b"", "headers": []}, receive))
    content_type, keep_alive = (
        ("application/x-ndjson", b"\n")
        if path == b"/generate"
        else ("text/event-stream", b": keep-alive\n\n")
    )
    assert response.headers["content-type"].startswith(content_type)
    for _ in range(2):
        assert await response.body_iterator.__anext__() == keep_alive
    return response.body_iterator


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(gateway, "KEEP_ALIVE_SECONDS", 0.01)


@pytest.mark.parametrize(
    "path, items, expected",
    [
        (b"/v1/completions", [Head("a", 200, [], None), b"data: 1\n\n"], b"data: 1\n\n"),
        (
            b"/v1/completions",
            [Head("a", 400, [], b'{"error": 1}')],
            b'data: {"error": 1}\n\ndata: [DONE]\n\n',
        ),
        (b"/generate", [Head("a", 400, [], b'{"error": 1}')], b'{"error": 1}\n'),
        (b"/v1/messages", [Head("a", 400, [], b'{"error": 1}')], b'event: error\ndata: {"error": 1}\n\n'),
    ],
)
def test_a_stream_in_rays_queue_gets_comments_and_then_its_reply(path, items, expected):
    async def scenario():
        reply = QueuedReply(*items)
        events = await waiting_stream(reply, path)
        reply.routed.set()
        return b"".join([event async for event in events if not event.startswith((b":", b"\n"))])

    assert asyncio.run(scenario()) == expected


def test_a_stream_whose_client_leaves_gives_up_its_place():
    async def scenario():
        reply = QueuedReply()
        await (await waiting_stream(reply)).aclose()
        return await asyncio.wait_for(reply.cancelled.wait(), 60)

    assert asyncio.run(scenario())


def test_an_expired_load_is_asked_for_and_a_stuck_replica_comes_last():
    now, asked = [0], []

    def replica(name, load):
        async def get_queue_len(deadline_s):
            asked.append(name)
            return await asyncio.Future() if load is None else load

        return SimpleNamespace(replica_id=ReplicaID(name, DEPLOYMENT), get_queue_len=get_queue_len)

    async def scenario():
        chooser = router.PrefixRouter(
            DEPLOYMENT,
            DeploymentHandleSource.REPLICA,
            use_replica_queue_len_cache=True,
            get_curr_time_s=lambda: now[0],
        )
        busy, light, stuck = replicas = [replica("busy", 50), replica("light", 2), replica("stuck", None)]
        chooser.on_new_queue_len_info(busy.replica_id, 50)
        now[0] += 3600
        chooser.on_new_queue_len_info(light.replica_id, 2)
        request = SimpleNamespace(kwargs={}, routing_context=SimpleNamespace())
        for _ in range(2):
            assert await chooser.choose_replicas(replicas, request) == [[light], [busy], [stuck]]

    asyncio.run(scenario())
    assert sorted(asked) == ["busy", "stuck"]
