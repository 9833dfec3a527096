"""Changes to past calls and results that the chat templates of several families need."""

from __future__ import annotations

from collections import deque

from .base import Turn


def one_call_per_turn(turns: list[Turn]) -> list[Turn]:
    """Gives each of a turn's calls a turn of its own, followed by its result."""
    unread = deque(turns)
    split = []
    while unread:
        turn = unread.popleft()
        calls = turn.get("tool_calls", ())
        if len(calls) < 2:
            split.append(turn)
            continue
        results: dict[str | None, list[Turn]] = {}
        while unread and unread[0]["role"] == "tool":
            results.setdefault(unread[0].get("tool_call_id"), []).append(unread.popleft())
        for index, call in enumerate(calls):
            said = {"role": turn["role"], "content": []} if index else turn
            split.append({**said, "tool_calls": [call]})
            split += results.pop(call["id"], [])
        split += [result for unmatched in results.values() for result in unmatched]
    return split


def text_of(turn: Turn) -> str:
    return "\n".join(part["text"] for part in turn["content"])


def move_text_to_reasoning(turn: Turn) -> None:
    """For templates that have no place for what the model said before its calls."""
    if text := text_of(turn):
        turn["reasoning_content"] = "\n\n".join(filter(None, [turn.get("reasoning_content"), text]))
    turn["content"] = []


def with_object_arguments(turns: list[Turn]) -> list[Turn]:
    """For templates that loop over a call's arguments, and would refuse every later turn after a broken call."""
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            function = call["function"]
            if not isinstance(function["arguments"], dict):
                function["arguments"] = {"malformed_arguments": function["arguments"]}
    return turns
