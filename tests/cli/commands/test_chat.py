"""`enginebox chat`. These also run on Python 3.8."""

import os
import pty
import select
import signal
import socket
import subprocess
import threading

import pytest

from enginebox.cli.api_client import ApiClient, printable
from enginebox.runtime import EngineboxError

from support.command import COMMAND, assert_refused, run, serving, wait_for
from support.scripted_api import DONE, event, said, scripted_api


class Terminal:
    def __init__(self, *arguments):
        self._keyboard, screen = pty.openpty()
        # A job in a shell's background ignores Ctrl-C, and its children would too.
        command = ["env", "--default-signal=INT", *COMMAND, *arguments]
        self.process = subprocess.Popen(command, stdin=screen, stdout=screen, stderr=screen)
        self._screen, self._unread = screen, b""

    def type(self, line):
        self.expect("> ")
        os.write(self._keyboard, line.encode() + b"\n")

    def expect(self, text):
        def is_shown():
            if select.select([self._keyboard], [], [], 0)[0]:
                self._unread += os.read(self._keyboard, 4096)
            return text.encode() in self._unread

        wait_for(is_shown, seconds=60)
        self._unread = self._unread.partition(text.encode())[2]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)
        os.close(self._screen)


def test_a_message_gets_the_servers_answer(tiny_bundle):
    with serving(tiny_bundle, "--kv-cache-tokens", 256) as server:
        expected = server.chat("When does the baker open?", max_tokens=12)["choices"][0]["message"]["content"]
        flags = ["chat", "--url", server.url, "--temperature", 0, "--max-tokens", 12]
        as_argument = run(*flags, "When does the baker open?")
        piped = run(*flags, input="When does the baker open?\n")
        assert_refused(run(*flags, "--model", "absent", "hello"), "404", "absent")
    assert expected and as_argument.stdout == piped.stdout == printable(expected) + "\n"


def test_a_conversation_remembers_what_was_shown_and_survives_errors_and_ctrl_c():
    released = threading.Event()

    def stalled():
        yield said("Half of")
        released.wait(60)

    def answer(body):
        question = body["messages"][-1]["content"]
        replies = {"refused": (400, "That is too long."), "slow": stalled()}
        return replies.get(question, [said(question.upper(), "stop"), DONE])

    flags = ["chat", "--system-prompt", "Be brief."]
    with scripted_api(answer) as api, Terminal(*flags, "--url", api.url) as tty:
        tty.type("one")
        tty.type("refused")
        tty.expect("That is too long.")
        tty.type("slow")
        tty.expect("Half of")
        tty.process.send_signal(signal.SIGINT)
        for line in ("two", "/clear", "three", "/quit"):
            tty.type(line)
        released.set()
        assert tty.process.wait(60) == 0

    histories = [[message["content"] for message in body["messages"]] for body in api.bodies]
    assert histories[-2:] == [["Be brief.", "one", "ONE", "slow", "Half of", "two"], ["Be brief.", "three"]]


def test_model_text_cannot_steer_the_terminal_and_thoughts_stay_out_of_the_answer():
    thought = event(choices=[{"delta": {"reasoning_content": "Hmm."}}])
    with scripted_api(lambda _: [thought, said("a\x1b[2J\x9b\rb\n\tc", "length"), DONE]) as api:
        result = run("chat", "--url", api.url, "hello", env={"ENGINEBOX_API_KEY": "secret"})
    assert result.stdout == "a[2Jb\n\tc\n"
    assert "Hmm." in result.stderr and "cut off" in result.stderr
    assert (api.keys, api.bodies[0]["model"]) == (["Bearer secret"], "theirs")


def test_no_server_is_reported_with_the_way_out():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result = run("chat", "--url", f"http://127.0.0.1:{unheard.getsockname()[1]}", "hello")
    assert_refused(result, "Cannot reach", "enginebox serve")


@pytest.mark.parametrize(
    "url",
    [
        "",
        "localhost:8000",
        "ftp://localhost",
        "http://localhost:port",
        "http://me:pw@localhost",
        "http://[::1",
    ],
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(EngineboxError, match="--url must look like"):
        ApiClient(url)


def test_events_may_have_comments_crlf_several_lines_and_no_done():
    pieces = [
        b": ping\r\n\r\n",
        b'event: x\r\ndata:{"choices":\r\n',
        b'data: [{"finish_reason": "stop"}]}\r\n\r\n',
    ]
    with scripted_api(lambda _: pieces) as api:
        assert list(ApiClient(api.url).stream("/completions", {})) == [
            {"choices": [{"finish_reason": "stop"}]}
        ]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ([said("cut")], "hung up"),
        ([said("a"), event(error={"message": "The engine failed."}), DONE], "The engine failed."),
        ([b"data: <html>\n\n"], "no OpenAI chunk"),
        ([b"data: [1]\n\n"], "no OpenAI chunk"),
        ((401, "Wrong key."), "Wrong key. .*--api-key"),
        ((200, "whole"), "did not answer with a stream"),
    ],
)
def test_a_broken_reply_is_an_error(reply, words):
    with scripted_api(lambda _: reply) as api, pytest.raises(EngineboxError, match=words):
        list(ApiClient(api.url).stream("/completions", {}))
