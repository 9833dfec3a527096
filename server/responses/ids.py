"""The ids of responses and their items. Each says where to find what it names, so that no index is needed.

After its prefix, an id has the home, which stands for the server that stores it, and then the response's secret.
An item's id ends with its number as well.
"""

from __future__ import annotations

import hashlib
import os
import re
import secrets

REPLICA_VARIABLE = "_ENGINEBOX_REPLICA"
"""Ray Serve's replicas give their servers a name in this environment variable."""

_ID = re.compile(r"[a-z]+_(?P<response>(?P<home>[0-9a-f]{8})[0-9a-f]{32})\d*")
_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}


def home_named(replica: str) -> str:
    return hashlib.sha256(replica.encode()).hexdigest()[:8]


def home_of(some_id: str) -> str | None:
    match = _ID.fullmatch(some_id)
    return match["home"] if match else None


def new_response_id() -> str:
    return f"resp_{home_named(os.environ.get(REPLICA_VARIABLE, ''))}{secrets.token_hex(16)}"


def item_id(response_id: str, item_type: str, number: int) -> str:
    return f"{_PREFIXES[item_type]}_{response_id.partition('_')[2]}{number}"


def response_of(some_id: str) -> str | None:
    """The id of the response that an item came with."""
    match = _ID.fullmatch(some_id)
    return f"resp_{match['response']}" if match else None
