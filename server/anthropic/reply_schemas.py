"""Reply bodies and stream events. msgspec evaluates these annotations, so they are spelt as Python 3.8 can."""

from typing import Any, Dict, List, Literal, Optional, Union

from msgspec import Struct

StopReason = Literal["end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"]


class _Typed(Struct, tag_field="type"):
    pass


class TextBlock(_Typed, tag="text"):
    text: str


class ThinkingBlock(_Typed, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(_Typed, tag="tool_use"):
    id: str
    name: str
    input: Dict[str, Any]


ContentBlock = Union[TextBlock, ThinkingBlock, ToolUseBlock]


class ThinkingTokens(Struct):
    thinking_tokens: int


class MessageUsage(Struct):
    """The prompt's length is the sum of the three counts of input tokens."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class Message(_Typed, tag="message"):
    id: str
    model: str
    content: List[ContentBlock]
    usage: MessageUsage
    stop_reason: Optional[StopReason] = None
    stop_sequence: Optional[str] = None
    role: Literal["assistant"] = "assistant"


class TokenCount(Struct):
    input_tokens: int


class TextDelta(_Typed, tag="text_delta"):
    text: str


class ThinkingDelta(_Typed, tag="thinking_delta"):
    thinking: str


class SignatureDelta(_Typed, tag="signature_delta"):
    signature: str


class InputJsonDelta(_Typed, tag="input_json_delta"):
    partial_json: str


class Stop(Struct):
    stop_reason: StopReason
    stop_sequence: Optional[str] = None


class MessageStart(_Typed, tag="message_start"):
    message: Message


class BlockStart(_Typed, tag="content_block_start"):
    index: int
    content_block: ContentBlock


class BlockDelta(_Typed, tag="content_block_delta"):
    index: int
    delta: Union[TextDelta, ThinkingDelta, SignatureDelta, InputJsonDelta]


class BlockStop(_Typed, tag="content_block_stop"):
    index: int


class MessageDelta(_Typed, tag="message_delta"):
    delta: Stop
    usage: MessageUsage


class MessageStop(_Typed, tag="message_stop"):
    pass


EVENTS = (MessageStart, BlockStart, BlockDelta, BlockStop, MessageDelta, MessageStop)
