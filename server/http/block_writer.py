"""The base for protocols whose reply is a list of blocks, each of which starts, grows and ends before the next."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Iterable, Literal

from msgspec import Struct

from ...runtime.frontend.deltas import Delta, Part, ReasoningDelta, ToolCallDelta
from ...runtime.frontend.output_collector import OutputCollector
from .reply_writer import ReplyWriter, data_event


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    tool_name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_cut_off: bool = False
    """By the token limit or a stop string."""

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlockWriter(ReplyWriter):
    """A whole reply is made by the same steps as a stream, so the two always agree."""

    def __init__(self, reply_id: str, output: OutputCollector, streamed: bool) -> None:
        super().__init__(reply_id, [output], streamed)
        self._output = output
        self._blocks: list[Block] = []
        self._last_delta = Delta(0)

    def whole(self) -> bytes:
        self._read(self._output.take())
        return self._body()

    def events(self, output: OutputCollector, deltas: list[Delta]) -> bytes:
        return named_events(self._read(deltas))

    @abstractmethod
    def _body(self) -> bytes:
        """The whole reply, once its last block has ended."""

    @abstractmethod
    def _started(self, block: Block) -> list[Struct]: ...

    @abstractmethod
    def _grew(self, block: Block, text: str) -> list[Struct]: ...

    @abstractmethod
    def _ended(self, block: Block) -> list[Struct]: ...

    def _read(self, deltas: list[Delta]) -> list[Struct]:
        events = []
        for delta in deltas:
            self._last_delta = delta
            for part in delta.parts:
                events += self._add(part)
            if delta.finish_reason:
                events += self._finish(is_cut_off=delta.finish_reason == "length" or bool(delta.stop_string))
        return events

    def _add(self, part: Part) -> list[Struct]:
        index = len(self._blocks)
        if isinstance(part, ToolCallDelta):
            block, text = Block(index, "call", part.id, part.name), part.arguments
        else:
            block, text = Block(index, "reasoning" if isinstance(part, ReasoningDelta) else "text"), part.text

        events = []
        if self._blocks and self._blocks[-1].kind == block.kind and not block.call_id:
            block = self._blocks[-1]
        else:
            events += self._ended(self._blocks[-1]) if self._blocks else []
            self._blocks.append(block)
            events += self._started(block)
        if text:
            block.pieces.append(text)
            events += self._grew(block, text)
        return events

    def _finish(self, is_cut_off: bool) -> list[Struct]:
        if not self._blocks:
            return []
        self._blocks[-1].is_cut_off = is_cut_off
        return self._ended(self._blocks[-1])


def named_events(events: Iterable[Struct]) -> bytes:
    """Server-sent events, each named after its struct's tag."""
    return b"".join(
        f"event: {event.__struct_config__.tag}\n".encode() + data_event(event) for event in events
    )
