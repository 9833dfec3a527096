"""Translates the frontend's deltas into chat replies."""

from __future__ import annotations

from msgspec import UNSET, UnsetType

from ...runtime.frontend.deltas import Delta, Logprob, ToolCallDelta, group_parts
from ...runtime.frontend.output_collector import OutputCollector, total_usage
from ..http.reply_writer import data_event, json_around, json_list
from .replies import OpenAIWriter, token_text
from .reply_schemas import (
    ChatChoice,
    ChatCompletion,
    ChatCompletionChunk,
    ChatLogprobs,
    ChunkChoice,
    ChunkDelta,
    ChunkFunction,
    ChunkToolCall,
    CompletionTokensDetails,
    ReplyFunction,
    ReplyMessage,
    ReplyToolCall,
    TokenLogprob,
    TopLogprob,
    Usage,
)


class ChatWriter(OpenAIWriter):
    id_prefix = "chatcmpl"

    def whole(self) -> bytes:
        (output,) = self.outputs
        choices = map(self._whole_choice, output.take())
        rest = self._usage(self.outputs), self._if_asked(output.job.prompt)
        return json_around(choices, lambda listed: ChatCompletion(*self._header, listed, *rest))

    def opening_events(self) -> bytes:
        (output,) = self.outputs
        opening = ChunkDelta(role="assistant", content="")
        choices = [ChunkChoice(index, opening, None, None) for index in range(output.job.n)]
        chunks = [self._chunk([choice], self._chunk_usage(output)) for choice in choices]
        chunks[0].prompt_token_ids = self._if_asked(output.job.prompt)
        return b"".join(map(data_event, chunks))

    def _usage(self, outputs: list[OutputCollector]) -> Usage:
        usage = super()._usage(outputs)
        usage.completion_tokens_details = CompletionTokensDetails(total_usage(outputs).reasoning_tokens)
        return usage

    def _whole_choice(self, delta: Delta) -> ChatChoice:
        reasoning, content, calls = group_parts(delta.parts)
        message = ReplyMessage(
            role="assistant",
            content=None if calls and not content else content,
            refusal=None,
            reasoning=reasoning or UNSET,
            reasoning_content=reasoning or UNSET,
            tool_calls=[ReplyToolCall(call.id, ReplyFunction(call.name, call.arguments)) for call in calls]
            or UNSET,
        )
        token_ids = self._if_asked(delta.token_ids)
        return ChatChoice(delta.index, message, _logprobs(delta.logprobs), delta.finish_reason, token_ids)

    def _chunk(self, choices: list[ChunkChoice], usage: Usage | UnsetType | None) -> ChatCompletionChunk:
        return ChatCompletionChunk(*self._header, choices, usage)

    def _chunk_choice(self, output: OutputCollector, delta: Delta) -> ChunkChoice:
        reasoning, content, calls = group_parts(delta.parts)
        added = ChunkDelta(
            content=content or UNSET,
            reasoning=reasoning or UNSET,
            reasoning_content=reasoning or UNSET,
            tool_calls=list(map(_chunk_call, calls)) if calls else UNSET,
        )
        token_ids = self._if_asked(delta.token_ids)
        return ChunkChoice(delta.index, added, _logprobs(delta.logprobs), delta.finish_reason, token_ids)


def _chunk_call(call: ToolCallDelta) -> ChunkToolCall:
    if not call.id:
        return ChunkToolCall(index=call.index, function=ChunkFunction(arguments=call.arguments))
    function = ChunkFunction(name=call.name, arguments=call.arguments)
    return ChunkToolCall(index=call.index, id=call.id, type="function", function=function)


def _logprobs(entries: list[Logprob] | None) -> ChatLogprobs | None:
    return None if entries is None else ChatLogprobs(json_list(_token_logprob, entries), refusal=None)


def _token_logprob(entry: Logprob) -> TokenLogprob:
    top = [TopLogprob(token_text(other), other.logprob, list(other.token_bytes)) for other in entry.top]
    return TokenLogprob(token_text(entry), entry.logprob, list(entry.token_bytes), top)
