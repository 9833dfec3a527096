"""Starting, stalling, dying and draining."""

import os
import signal
import socket

import pytest

from support.command import COMMAND, Server, has_ended, http_request, serving, started, wait_for
from support.faults import FAULTY_COMMAND, LONG, Switches, error_of, events_of, faulty_serving


def start_both_kinds(server, background):
    replies = [background(server.post, "/v1/completions", **LONG, stream=stream) for stream in (True, False)]
    wait_for(lambda: server.load()[0] == 2)
    return replies


def status_of(server, path):
    return server.http.get(path).status_code


def test_nothing_answers_until_the_warm_up_is_done(tiny_bundle, tmp_path):
    switches = Switches(tmp_path)
    with socket.socket() as holder:
        # Bound but not listening, which keeps the port from others and leaves it to the server.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        address = holder.getsockname()
        (tmp_path / "hold").touch()
        with started(
            "serve", tiny_bundle, "--port", address[1], env=switches.env, command=FAULTY_COMMAND
        ) as run:
            switches.wait_until_reached("hold")
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(address)
            (tmp_path / "hold").unlink()
            server = Server(*run)
            with server.http:
                assert status_of(server, "/health") == status_of(server, "/health/ready") == 200
            assert server.url == f"http://127.0.0.1:{address[1]}"


def test_a_failed_warm_up_stops_the_start(tiny_bundle, tmp_path):
    switches = Switches(tmp_path)
    arguments = ("serve", tiny_bundle, "--port", 0)
    (tmp_path / "fail-steps").touch()
    with started(*arguments, env=switches.env, command=FAULTY_COMMAND) as (process, log):
        assert process.wait(120) == 1
        assert "cannot run" in log.read_text() and "Serving" not in log.read_text()


def test_liveness_fails_while_steps_stall_and_only_then(tiny_bundle):
    with faulty_serving(tiny_bundle, "--step-timeout", 0.5) as server:
        with server.switches.on("hold"), server.connect() as client:
            client.sendall(http_request("/v1/completions", **LONG))
            wait_for(lambda: status_of(server, "/health") == 503)
            client.close()  # a client that gives up does not mend the engine
            wait_for(lambda: server.metric('enginebox_requests_total{outcome="aborted"}'))
            assert server.http.get("/health").json()["error"]["code"] == "engine_stalled"
            assert status_of(server, "/health/ready") == 503
        wait_for(lambda: status_of(server, "/health") == 200 and server.load() == (0, 0, 0))
        server.complete([5], max_tokens=1)
        with pytest.raises(AssertionError, match="timed out"):  # idle is not stalled
            wait_for(lambda: status_of(server, "/health") != 200, seconds=1)


def test_a_lost_device_fails_every_request_and_then_the_process(tiny_bundle, background):
    with faulty_serving(tiny_bundle) as server, server.switches.on("slow"):
        replies = start_both_kinds(server, background)
        with server.switches.on("lose-device"):
            assert all("device is lost" in error_of(reply.result()) for reply in replies)
        assert server.process.wait(60) == 1
        assert "device is lost" in server.log


def test_a_killed_engine_fails_every_request_and_then_the_process(tiny_bundle, background):
    with faulty_serving(tiny_bundle) as server, server.switches.on("slow"), server.connect() as stalled:
        stalled.sendall(http_request("/v1/completions", **LONG)[:-1])  # it must not keep the process alive
        replies = start_both_kinds(server, background)
        os.kill(server.engine_pid, signal.SIGKILL)
        assert all("was killed" in error_of(reply.result()) for reply in replies)
        assert server.process.wait(25) == 1
        assert "Traceback" not in server.log


def test_the_engine_never_outlives_the_server_even_when_stuck(tiny_bundle):
    with faulty_serving(tiny_bundle) as server, server.switches.on("hold"), server.connect() as client:
        client.sendall(http_request("/v1/completions", **LONG))
        server.switches.wait_until_reached("hold")
        engine = server.engine_pid
        server.process.kill()
        wait_for(lambda: has_ended(engine))


@pytest.fixture
def heeding_sighup():
    """If the tests run under nohup, a server that they start would inherit its order to ignore SIGHUP."""
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, inherited)


@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGHUP, signal.SIGTERM, signal.SIGHUP]])
def test_a_signal_drains_while_alive_but_not_ready(tiny_bundle, background, heeding_sighup, signals):
    with faulty_serving(tiny_bundle) as server:
        engine = server.engine_pid
        with server.switches.on("slow"):
            streamed, whole = start_both_kinds(server, background)
            for number in signals:
                for pid in (server.process.pid, engine):  # as a service manager signals the whole group
                    os.kill(pid, number)
                wait_for(lambda: status_of(server, "/health/ready") == 503)
            assert status_of(server, "/health") == 200
            late = server.post("/v1/completions", **LONG)
            assert (late.status_code, late.headers["connection"]) == (
                503,
                "close",
            ) and "retry-after" in late.headers

        assert events_of(streamed.result())[-1]["choices"][0]["finish_reason"] == "length"
        assert whole.result().json()["usage"]["completion_tokens"] == LONG["max_tokens"]
        assert server.process.wait(60) == 0
        assert has_ended(engine)


@pytest.mark.parametrize(
    "timeout, signals", [(0.2, [signal.SIGTERM]), (600, [signal.SIGTERM, signal.SIGINT])]
)
def test_a_timeout_or_a_second_signal_cuts_the_drain_short(tiny_bundle, background, timeout, signals):
    with faulty_serving(tiny_bundle, "--drain-timeout", timeout) as server, server.switches.on("slow"):
        replies = start_both_kinds(server, background)
        for number in signals:
            server.process.send_signal(number)
            wait_for(lambda: "Stopping" in server.log)
        assert all("shut down" in error_of(reply.result()) for reply in replies)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


def test_under_nohup_a_hangup_is_ignored(tiny_bundle):
    with serving(tiny_bundle, "--threads", 1, command=["nohup", *COMMAND]) as server:
        server.process.send_signal(signal.SIGHUP)
        server.complete([5], max_tokens=1)
        assert status_of(server, "/health/ready") == 200
