"""What the agent protocols share in reading a conversation back: its turns, and the model's earlier reasoning."""

from __future__ import annotations

import base64
import dataclasses
import itertools
from typing import Iterable, Iterator

from ..runtime.frontend.request import ContentPart, Message

_SYSTEM_ROLES = ("system", "developer")
_PACKED = "enginebox:"


def in_turns(messages: list[Message]) -> list[Message]:
    """Rearranges what agents send into what every chat template takes.

    That is one system message at the start, no two turns in a row from one speaker, and images only from the user.
    """
    system = list(itertools.takewhile(lambda message: message.role in _SYSTEM_ROLES, messages))
    rest = [
        dataclasses.replace(message, role="user") if message.role in _SYSTEM_ROLES else message
        for message in messages[len(system) :]
    ]
    turns = [_joined(system)] if system else []
    for role, run in _runs(_with_images_after_results(rest)):
        turns += run if role == "tool" else [_joined(run)]
    return turns


def pack_reasoning(text: str) -> str:
    """For the opaque field that clients send back with a thought. It is encoded, not encrypted or signed."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Empty if another maker's server wrote the field, since only that server can read it."""
    if not packed.startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(packed[len(_PACKED) :]).decode()
    except ValueError:
        return ""


def _runs(messages: Iterable[Message]) -> Iterator[tuple[str, list[Message]]]:
    for role, run in itertools.groupby(messages, lambda message: message.role):
        yield role, list(run)


def _with_images_after_results(messages: list[Message]) -> Iterator[Message]:
    for role, run in _runs(messages):
        if role != "tool":
            yield from run
            continue
        for result in run:
            yield dataclasses.replace(
                result, content=[part for part in result.content if isinstance(part, str)]
            )
        if images := [image for result in run for image in result.images]:
            yield Message("user", images)


def _joined(run: list[Message]) -> Message:
    return Message(
        run[0].role,
        _joined_content(run),
        reasoning="\n\n".join(message.reasoning for message in run if message.reasoning),
        tool_calls=[call for message in run for call in message.tool_calls],
    )


def _joined_content(run: list[Message]) -> list[ContentPart]:
    """One message keeps its parts. Those of several get blank lines between them, which not all templates add."""
    contents = [message.content for message in run if any(message.content)]
    if len(contents) == 1:
        return list(contents[0])
    joined: list[ContentPart] = []
    for is_text, parts in itertools.groupby(itertools.chain(*contents), lambda part: isinstance(part, str)):
        run_of_parts = list(parts)
        joined += ["\n\n".join(map(str, run_of_parts))] if is_text else run_of_parts
    return joined
