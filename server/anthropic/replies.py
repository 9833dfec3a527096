"""Translates the frontend's deltas into a message, or into the events that build it."""

from __future__ import annotations

import uuid
from typing import Any

import msgspec
import pydantic_core
from msgspec import Struct

from ...runtime.frontend.deltas import Delta
from ...runtime.frontend.output_collector import OutputCollector, total_usage
from ..errors import ANTHROPIC_ERRORS
from ..http.block_writer import Block, BlockWriter, named_events
from ..turns import pack_reasoning
from .reply_schemas import (
    BlockDelta,
    BlockStart,
    BlockStop,
    ContentBlock,
    InputJsonDelta,
    Message,
    MessageDelta,
    MessageStart,
    MessageStop,
    MessageUsage,
    SignatureDelta,
    Stop,
    TextBlock,
    TextDelta,
    ThinkingBlock,
    ThinkingDelta,
    ThinkingTokens,
    ToolUseBlock,
)
from .schemas import MessagesRequest


class MessageWriter(BlockWriter):
    errors = ANTHROPIC_ERRORS

    def __init__(self, request: MessagesRequest, model: str, output: OutputCollector) -> None:
        super().__init__(f"msg_{uuid.uuid4().hex}", output, request.stream)
        self._model = model
        self._max_tokens = request.max_tokens
        self._shows_thinking = not (request.thinking and request.thinking.display == "omitted")
        # Clients parse arguments as they arrive, and raise if they are not JSON. So unless a grammar makes them
        # JSON, or the client has asked for them as they are, they are sent when whole.
        is_forced = request.tool_choice.type in ("any", "tool")
        self._streamed_tools = {
            tool.name for tool in request.tools if is_forced or tool.strict or tool.eager_input_streaming
        }
        self._content: list[ContentBlock] = []
        self._has_started = False

    def events(self, output: OutputCollector, deltas: list[Delta]) -> bytes:
        """message_start waits for the engine to start the job: only then is the count of cached tokens known."""
        start = [] if self._has_started else [MessageStart(Message(self.id, self._model, [], self._usage()))]
        self._has_started = True
        return named_events(start) + super().events(output, deltas)

    def closing_events(self) -> bytes:
        return named_events([MessageDelta(self._stop(), self._usage()), MessageStop()])

    def _body(self) -> bytes:
        stop = self._stop()
        message = Message(
            self.id, self._model, self._content, self._usage(), stop.stop_reason, stop.stop_sequence
        )
        return msgspec.json.encode(message)

    def _started(self, block: Block) -> list[Struct]:
        if block.kind == "call":
            return [BlockStart(block.index, ToolUseBlock(block.call_id, block.tool_name, {}))]
        return [BlockStart(block.index, TextBlock("") if block.kind == "text" else ThinkingBlock("", ""))]

    def _grew(self, block: Block, text: str) -> list[Struct]:
        if block.kind == "text":
            return [BlockDelta(block.index, TextDelta(text))]
        if block.kind == "reasoning":
            return [BlockDelta(block.index, ThinkingDelta(text))] if self._shows_thinking else []
        is_streamed = block.tool_name in self._streamed_tools
        return [BlockDelta(block.index, InputJsonDelta(text))] if is_streamed else []

    def _ended(self, block: Block) -> list[Struct]:
        events: list[Struct] = []
        if block.kind == "text":
            self._content.append(TextBlock(block.text))
        elif block.kind == "reasoning":
            # Clients send a thought back only if it has a signature, which is also where a hidden one travels.
            shown, hidden = (block.text, "") if self._shows_thinking else ("", block.text)
            signature = pack_reasoning(hidden)
            self._content.append(ThinkingBlock(shown, signature))
            events.append(BlockDelta(block.index, SignatureDelta(signature)))
        else:
            arguments = _tool_input(block)
            self._content.append(ToolUseBlock(block.call_id, block.tool_name, arguments))
            if block.tool_name not in self._streamed_tools:
                events.append(
                    BlockDelta(block.index, InputJsonDelta(msgspec.json.encode(arguments).decode()))
                )
        return [*events, BlockStop(block.index)]

    def _stop(self) -> Stop:
        delta = self._last_delta
        if delta.finish_reason == "length":
            had_room = self._output.job.max_tokens == self._max_tokens
            return Stop("max_tokens" if had_room else "model_context_window_exceeded")
        if delta.stop_string and delta.finish_reason == "stop":
            return Stop("stop_sequence", delta.stop_string)
        # A malformed call counts too, so that the client answers it with an error and the model can try again.
        return Stop("tool_use" if any(block.kind == "call" for block in self._blocks) else "end_turn")

    def _usage(self) -> MessageUsage:
        usage = total_usage(self.outputs)
        return MessageUsage(
            input_tokens=usage.prompt_tokens - usage.cached_tokens,
            cache_read_input_tokens=usage.cached_tokens,
            cache_creation_input_tokens=0,
            output_tokens=usage.completion_tokens,
            output_tokens_details=ThinkingTokens(usage.reasoning_tokens),
        )


def _tool_input(call: Block) -> dict[str, Any]:
    """The input must be an object, so other text is wrapped as Anthropic's manual suggests."""
    try:
        arguments = pydantic_core.from_json(
            call.text or "{}", allow_inf_nan=False, allow_partial=call.is_cut_off
        )
    except ValueError:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"INVALID_JSON": call.text}
