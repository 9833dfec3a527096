"""Ranks replicas for a request: by how much of its prompt they have seen, unless they are overloaded."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from typing import Any, Collection, Mapping, Sequence

import msgspec

# Prompts are compared as the JSON that the client sent, so that a gateway needs no tokenizer.
_PIECE_BYTES = 128
_MAX_PIECES = 512
_REMEMBERED_PIECES = 1 << 15

# How far a replica's load may exceed the lowest before its cache stops counting.
_SPARE_REQUESTS = 4
_SPARE_SHARE = 0.25


class _Prompt(msgspec.Struct):
    """In the order in which chat templates render them. `model` leads, since adapters share no cached prefix."""

    model: msgspec.Raw = msgspec.Raw()
    tools: msgspec.Raw = msgspec.Raw()
    instructions: msgspec.Raw = msgspec.Raw()
    system: msgspec.Raw = msgspec.Raw()
    messages: msgspec.Raw = msgspec.Raw()
    input: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()


def prefix_digests(body: bytes) -> list[bytes]:
    """One for each whole piece of the prompt, covering all before it too."""
    try:
        fields = msgspec.structs.astuple(msgspec.json.decode(body, type=_Prompt))
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return []  # the server will say what is wrong
    limit = _MAX_PIECES * _PIECE_BYTES
    prompt = b"".join(memoryview(field)[:limit] for field in fields)[:limit]
    chain = hashlib.blake2b(digest_size=8)
    digests = []
    for end in range(_PIECE_BYTES, len(prompt) + 1, _PIECE_BYTES):
        chain.update(prompt[end - _PIECE_BYTES : end])
        digests.append(chain.digest())
    return digests


class Affinity:
    def __init__(self) -> None:
        self._seen: dict[str, OrderedDict[bytes, None]] = {}

    def rank(self, loads: Mapping[str, int], digests: Sequence[bytes], failed: Collection[str]) -> list[str]:
        """Best first. Replicas that have `failed` this request come last."""
        self._seen = {replica: seen for replica, seen in self._seen.items() if replica in loads}
        lowest = min((load for replica, load in loads.items() if replica not in failed), default=0)
        allowed = lowest + max(_SPARE_REQUESTS, _SPARE_SHARE * lowest)

        def key(replica: str) -> tuple[Any, ...]:
            if not digests or loads[replica] > allowed:
                return replica in failed, True, loads[replica]
            # The hash breaks ties alike in every gateway, and for requests that arrive together.
            tie_breaker = hashlib.blake2b(digests[0] + replica.encode()).digest()
            return replica in failed, False, -self._match(replica, digests), tie_breaker

        return sorted(loads, key=key)

    def record(self, replica: str, digests: Sequence[bytes]) -> None:
        seen = self._seen.setdefault(replica, OrderedDict())
        for digest in reversed(digests):  # so that a prompt is forgotten from its end
            seen[digest] = None
            seen.move_to_end(digest)
        while len(seen) > _REMEMBERED_PIECES:
            seen.popitem(last=False)

    def _match(self, replica: str, digests: Sequence[bytes]) -> int:
        seen = self._seen.get(replica, ())
        return next((count for count, digest in enumerate(digests) if digest not in seen), len(digests))
