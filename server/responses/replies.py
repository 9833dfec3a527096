"""Translates the frontend's deltas into a response, or into the events that build it, and stores it."""

from __future__ import annotations

import itertools
import time
from typing import Any, Callable

import msgspec
from msgspec import UNSET, Struct

from ...runtime.frontend.deltas import ContentDelta
from ...runtime.frontend.output_collector import OutputCollector, total_usage
from ..errors import RESPONSES_ERRORS
from ..http.block_writer import Block, BlockWriter, named_events
from ..turns import pack_reasoning
from . import ids
from . import reply_schemas as reply
from .history import History
from .items import ItemStatus
from .schemas import ResponsesRequest
from .store import ResponseStore, StoredItem, StoredResponse
from .translate import functions_by_name

_ECHOED = set(reply.ResponseObject.__struct_fields__) & set(ResponsesRequest.model_fields)
_ITEM_TYPES = {"text": "message", "reasoning": "reasoning", "call": "function_call"}
_DELTA_EVENTS = {
    "text": reply.OutputTextDelta,
    "reasoning": reply.ReasoningTextDelta,
    "call": reply.ArgumentsDelta,
}


def new_response(request: ResponsesRequest, model: str) -> reply.ResponseObject:
    """A response with no output yet. It repeats most of the request's settings."""
    settings = request.model_dump(include=_ECHOED, by_alias=True)
    settings.update(model=model, service_tier="default")
    response = reply.ResponseObject(id=ids.new_response_id(), created_at=int(time.time()), **settings)
    msgspec.json.encode(response)  # text that cannot be sent back must fail now, and not in the stream
    return response


class ResponseWriter(BlockWriter):
    errors = RESPONSES_ERRORS

    def __init__(
        self,
        request: ResponsesRequest,
        response: reply.ResponseObject,
        history: History,
        output: OutputCollector,
        store: ResponseStore,
    ) -> None:
        super().__init__(response.id, output, request.stream)
        response.temperature, response.top_p = output.job.temperature, output.job.top_p
        response.presence_penalty = output.job.presence_penalty
        response.frequency_penalty = output.job.frequency_penalty
        self._response = response
        self._inputs = history.items
        self._store = store
        self._packs_reasoning = "reasoning.encrypted_content" in request.include
        self._namespaced = {
            name: (namespace.name, function.name)
            for name, function, namespace in functions_by_name(request)
            if namespace
        }
        self._sequence_numbers = itertools.count()

    def opening_events(self) -> bytes:
        return named_events(self._event(kind, self._response) for kind in (reply.Created, reply.InProgress))

    def closing_events(self) -> bytes:
        body = msgspec.Raw(self._body())
        kind = reply.Completed if self._response.status == "completed" else reply.Incomplete
        return named_events([self._event(kind, body)])

    def error_events(self, message: str) -> bytes:
        error = self.errors.last_events(self.errors.body(500, message), next(self._sequence_numbers))
        response = self._response
        response.status, response.error, response.store = "failed", reply.ResponseError(message), False
        return error + named_events([self._event(reply.Failed, response)])

    def _body(self) -> bytes:
        """Stores the response before the client hears that it is done, so a follow-up always finds it."""
        response = self._response
        response.usage = self._usage()
        if self._last_delta.finish_reason == "length":
            response.status, response.incomplete_details = "incomplete", reply.IncompleteDetails()
        else:
            response.status, response.completed_at = "completed", int(time.time())
        if response.store:
            outputs = [StoredItem(item.id, msgspec.json.encode(item)) for item in response.output]
            stored = StoredResponse(msgspec.json.encode(response), self._inputs, outputs)
            if self._store.put(self.id, stored):
                return stored.body
            response.store = False
        return msgspec.json.encode(response)

    def _finish(self, is_cut_off: bool) -> list[Struct]:
        """A reply that says nothing still has a message, or a follow-up would lack the assistant's turn."""
        events = [] if self._blocks else self._add(ContentDelta(""))
        return events + super()._finish(is_cut_off)

    def _started(self, block: Block) -> list[Struct]:
        events = [self._event(reply.ItemAdded, block.index, self._item(block, "in_progress"))]
        if block.kind != "call":
            part = reply.OutputText("") if block.kind == "text" else reply.ReasoningText("")
            events.append(self._block_event(reply.PartAdded, block, part))
        return events

    def _grew(self, block: Block, text: str) -> list[Struct]:
        return [self._block_event(_DELTA_EVENTS[block.kind], block, text)]

    def _ended(self, block: Block) -> list[Struct]:
        item = self._item(block, "incomplete" if block.is_cut_off else "completed")
        self._response.output.append(item)
        if isinstance(item, reply.OutputCall):
            events = [self._block_event(reply.ArgumentsDone, block, item.name, item.arguments)]
        else:
            (part,) = item.content
            text_done = reply.OutputTextDone if block.kind == "text" else reply.ReasoningTextDone
            events = [
                self._block_event(text_done, block, part.text),
                self._block_event(reply.PartDone, block, part),
            ]
        return [*events, self._event(reply.ItemDone, block.index, item)]

    def _item(self, block: Block, status: ItemStatus) -> reply.OutputItem:
        item_id, text = self._item_id(block), block.text
        if block.kind == "call":
            namespace, name = self._namespaced.get(block.tool_name, (UNSET, block.tool_name))
            return reply.OutputCall(item_id, status, block.call_id, name, text, namespace)
        has_part = status != "in_progress"  # an event of its own adds it
        if block.kind == "text":
            return reply.OutputMessage(item_id, status, [reply.OutputText(text)] if has_part else [])
        packed = pack_reasoning(text) if self._packs_reasoning and has_part else UNSET
        return reply.OutputReasoning(item_id, status, [reply.ReasoningText(text)] if has_part else [], packed)

    def _item_id(self, block: Block) -> str:
        return ids.item_id(self.id, _ITEM_TYPES[block.kind], len(self._inputs) + block.index)

    def _event(self, kind: Callable[..., Struct], *fields: Any) -> Struct:
        return kind(next(self._sequence_numbers), *fields)

    def _block_event(self, kind: Callable[..., Struct], block: Block, *fields: Any) -> Struct:
        return self._event(kind, block.index, self._item_id(block), *fields)

    def _usage(self) -> reply.ResponseUsage:
        usage = total_usage(self.outputs)
        return reply.ResponseUsage(
            usage.prompt_tokens,
            reply.InputTokensDetails(usage.cached_tokens),
            usage.completion_tokens,
            reply.OutputTokensDetails(usage.reasoning_tokens),
            usage.prompt_tokens + usage.completion_tokens,
        )
