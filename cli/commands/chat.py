"""`enginebox chat`: talks to an OpenAI-compatible server from the terminal."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import sys

from ...runtime.errors import EngineboxError
from ..api_client import ApiClient, Json, add_client_arguments, printable

_KEYS = "Ctrl-C stops a reply, /clear forgets the conversation, and /quit or Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("message", nargs="?", metavar="MESSAGE", help="answer this and exit")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1", help="default: %(default)s")
    add_client_arguments(parser)
    parser.add_argument("--system-prompt", metavar="TEXT", help="the conversation's first message")
    parser.add_argument("--temperature", type=float, metavar="X", help="default: the server's")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the longest reply (default: no limit)")


def run(arguments: argparse.Namespace) -> None:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    client = ApiClient(arguments.url, arguments.api_key)
    options = {
        "model": arguments.model or client.first_model(),
        "temperature": arguments.temperature,
        "max_tokens": arguments.max_tokens,
    }
    given = {name: value for name, value in options.items() if value is not None}
    conversation = Conversation(client, given, arguments.system_prompt)

    if arguments.message is not None:
        conversation.say(arguments.message)
    elif sys.stdin.isatty():
        _note(f"Talking to {printable(given['model'])}. {_KEYS}")
        _converse(conversation)
    else:
        conversation.say(sys.stdin.read().rstrip("\r\n"))


class Conversation:
    def __init__(self, client: ApiClient, options: Json, system_prompt: str | None) -> None:
        self._client = client
        self._options = options
        self._opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._turns: list[Json] = []

    def clear(self) -> None:
        self._turns.clear()

    def say(self, text: str) -> None:
        """Sends a message and prints the reply. A partial reply stays in the history; an unanswered turn does not."""
        question = {"role": "user", "content": text}
        body = {**self._options, "messages": [*self._opening, *self._turns, question]}
        answer, finish_reason = "", None
        try:
            with contextlib.closing(self._client.stream("/chat/completions", body)) as chunks:
                for choice in (choice for chunk in chunks for choice in chunk["choices"]):
                    delta = choice.get("delta") or {}
                    thought, content = delta.get("reasoning_content") or "", delta.get("content") or ""
                    answer += content
                    finish_reason = choice.get("finish_reason") or finish_reason
                    print(printable(thought), end="", flush=True, file=sys.stderr)
                    print(printable(content), end="", flush=True)
        finally:
            if answer:
                self._turns += [question, {"role": "assistant", "content": answer}]
                print(flush=True)
        if finish_reason == "length":
            _note("[The reply was cut off at the token limit.]")


def _converse(conversation: Conversation) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives `input` editing keys and a history
    while True:
        try:
            line = input("> ").strip()
            if line == "/quit":
                return
            if line == "/clear":
                conversation.clear()
            elif line:
                conversation.say(line)
        except EOFError:
            print()
            return
        except KeyboardInterrupt:
            print()
        except EngineboxError as error:
            _note(str(error))


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
