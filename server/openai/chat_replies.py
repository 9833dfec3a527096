"""OpenAI's chat replies."""

from __future__ import annotations

from ...runtime.frontend.output_collector import Completion, Logprob, Transcript
from ...runtime.frontend.reply_parser import Expectation, ReplyParser
from .replies import Json, ReplyFormat, token_text
from .schemas import GenerationRequest


class ChatFormat(ReplyFormat):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, request: GenerationRequest, model: str, transcripts: list[Transcript], expected: Expectation
    ) -> None:
        super().__init__(request, model, transcripts)
        self._parsers = [ReplyParser(expected) for _ in range(request.n)]

    def whole(self) -> Json:
        return {**super().whole(), **self._prompt_ids()}

    def opening_chunks(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        chunks = [self._chunk([{"index": index, **opening}]) for index in range(self.request.n)]
        chunks[0].update(self._prompt_ids())
        return chunks

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.transcripts[0].job.prompt} if self.request.return_token_ids else {}

    def _content(self, transcript: Transcript, piece: Completion, streamed: bool) -> Json:
        parser = self._parsers[piece.index]
        parsed = parser.feed(piece.text, is_last=piece.finish_reason is not None)
        message: Json = {"content": parsed.content} if parsed.content else {}
        if parsed.reasoning:
            message["reasoning_content"] = parsed.reasoning
        if parsed.calls:
            message["tool_calls"] = parsed.calls

        content: Json = {"logprobs": _logprobs(piece.logprobs)}
        if piece.finish_reason == "stop" and parser.call_count:
            content["finish_reason"] = "tool_calls"
        if streamed:
            return {"delta": message, **content}
        for call in parsed.calls:
            del call["index"]
        blank = {"role": "assistant", "content": None if parsed.calls else "", "refusal": None}
        return {"message": {**blank, **message}, **content}


def _logprobs(entries: list[Logprob] | None) -> Json | None:
    if entries is None:
        return None
    content = [{**_entry(entry), "top_logprobs": list(map(_entry, entry.top))} for entry in entries]
    return {"content": content, "refusal": None}


def _entry(entry: Logprob) -> Json:
    return {"token": token_text(entry), "logprob": entry.logprob, "bytes": list(entry.token_bytes)}
