"""A client for OpenAI-compatible servers. It uses the standard library, so that every install has it."""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import os
import re
import ssl
from typing import Any, Dict, Generator, Iterator
from urllib.parse import urlsplit

from ..runtime.errors import EngineboxError

Json = Dict[str, Any]

# A request may wait long in a full server's queue before its first byte.
_SILENCE_SECONDS = 600
_MAX_QUOTED_CHARS = 500
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """What a server sends must not steer the terminal."""
    return _TERMINAL_CONTROLS.sub("", text)


def add_client_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--model", metavar="NAME", help="default: the server's first that generates text")
    parser.add_argument("--api-key", metavar="KEY", help="default: ENGINEBOX_API_KEY")


class ApiClient:
    """Each request has a connection of its own, so threads may share a client."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        try:
            parts = urlsplit(url)
            port = parts.port
            is_plain = re.fullmatch(r"[!-~]+", url) and not (parts.query or "@" in parts.netloc)
            if parts.scheme not in ("http", "https") or not parts.hostname or not is_plain:
                raise ValueError(url)
        except ValueError:
            raise EngineboxError(
                "--url must look like http://127.0.0.1:8000/v1, with no user name or query."
            ) from None
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._host, self._port = parts.hostname, port or (443 if self._tls else 80)
        self._prefix = parts.path.rstrip("/") or "/v1"
        self.url = f"{parts.scheme}://{parts.netloc}{self._prefix}"

        self._headers = {"Content-Type": "application/json"}
        api_key = api_key or os.environ.get("ENGINEBOX_API_KEY")
        if api_key:
            if not re.fullmatch(r"[ -~]+", api_key):
                raise EngineboxError("--api-key must be printable ASCII.")
            self._headers["Authorization"] = f"Bearer {api_key}"

    def first_model(self) -> str:
        """One that generates text, if there is any. Other makers' servers list no task."""
        with self._request("GET", "/models") as reply:
            listing = reply.read()
        try:
            models = json.loads(listing)["data"]
            generating = [model for model in models if model.get("task", "generate") == "generate"]
            return str((generating or models)[0]["id"])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise EngineboxError(f"{self.url}/models lists no model. Check --url, or give --model.") from None

    def stream(self, path: str, body: Json) -> Generator[Json, None, None]:
        """Yields the reply's chunks. Closing the generator hangs up."""
        finished = False
        with self._request("POST", path, {**body, "stream": True}) as reply:
            if "event-stream" not in reply.getheader("Content-Type", ""):
                raise EngineboxError(f"{self.url}{path} did not answer with a stream. Check --url.")
            for data in _event_data(reply):
                if data.strip() == b"[DONE]":
                    return
                chunk = self._chunk(data)
                finished = finished or any(choice.get("finish_reason") for choice in chunk["choices"])
                yield chunk
        if not finished:
            raise EngineboxError(f"{self.url} hung up in the middle of a reply.")

    def _chunk(self, data: bytes) -> Json:
        try:
            chunk = json.loads(data)
            failed = chunk.get("error")
            chunk["choices"] = [dict(choice) for choice in chunk.get("choices") or ()]
        except (ValueError, AttributeError, TypeError):
            raise EngineboxError(f"{self.url} sent no OpenAI chunk: {_message_in(data)}") from None
        if failed:
            raise EngineboxError(f"The reply failed: {_message_in(data)}")
        return chunk

    @contextlib.contextmanager
    def _request(
        self, method: str, path: str, body: Json | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        connection = self._connect()
        try:
            encoded = None if body is None else json.dumps(body).encode()
            connection.request(method, self._prefix + path, encoded, self._headers)
            with connection.getresponse() as reply:
                if reply.status != 200:
                    hint = " Give the server's key in --api-key." if reply.status == 401 else ""
                    raise EngineboxError(
                        f"{self.url}{path} answered {reply.status}: {_message_in(reply.read())}{hint}"
                    )
                yield reply
        except (OSError, http.client.HTTPException) as error:
            raise EngineboxError(f"The connection to {self.url} broke: {printable(str(error))}.") from None
        finally:
            connection.close()

    def _connect(self) -> http.client.HTTPConnection:
        connection = (
            http.client.HTTPSConnection(self._host, self._port, timeout=_SILENCE_SECONDS, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(self._host, self._port, timeout=_SILENCE_SECONDS)
        )
        try:
            connection.connect()
        except ssl.SSLCertVerificationError as error:
            raise EngineboxError(
                f"The certificate of {self.url} is not trusted: {error.verify_message}. "
                "To trust one of your own, name its file in SSL_CERT_FILE."
            ) from None
        except (OSError, UnicodeError) as error:
            raise EngineboxError(
                f"Cannot reach {self.url}: {error}. Start a server with `enginebox serve`, or check --url."
            ) from None
        return connection


def _event_data(reply: http.client.HTTPResponse) -> Iterator[bytes]:
    """The data of each server-sent event, which may span lines."""
    lines: list[bytes] = []
    for line in reply:
        if line.startswith(b"data:"):
            lines.append(line[len(b"data:") :])
        elif lines and not line.strip():
            yield b"".join(lines)
            lines = []


def _message_in(body: bytes) -> str:
    try:
        message = str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        message = body.decode(errors="replace")
    return " ".join(printable(message[:_MAX_QUOTED_CHARS]).split())
