"""Reply bodies and stream events. msgspec evaluates these annotations, so they are spelt as Python 3.8 can."""

from typing import Any, Dict, List, Literal, Optional, Union

from msgspec import UNSET, Struct, UnsetType

from .items import ItemStatus


class _Typed(Struct, tag_field="type"):
    pass


class OutputText(_Typed, tag="output_text"):
    text: str
    annotations: List[Any] = []
    logprobs: List[Any] = []


class ReasoningText(_Typed, tag="reasoning_text"):
    text: str


class _OutputItem(_Typed):
    id: str
    status: ItemStatus


class OutputMessage(_OutputItem, tag="message"):
    content: List[OutputText]
    role: Literal["assistant"] = "assistant"


class OutputReasoning(_OutputItem, tag="reasoning"):
    content: List[ReasoningText]
    encrypted_content: Union[str, UnsetType] = UNSET
    summary: List[Any] = []


class OutputCall(_OutputItem, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: Union[str, UnsetType] = UNSET


OutputItem = Union[OutputMessage, OutputReasoning, OutputCall]


class InputTokensDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokensDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseError(Struct):
    message: str
    code: Literal["server_error"] = "server_error"


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ResponseObject(Struct, tag_field="object", tag="response", kw_only=True):
    id: str
    model: str
    created_at: int
    completed_at: Optional[int] = None
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    error: Optional[ResponseError] = None
    incomplete_details: Optional[IncompleteDetails] = None
    output: List[OutputItem] = []
    usage: Optional[ResponseUsage] = None

    # The settings that the reply was made with.
    temperature: Optional[float]
    top_p: Optional[float]
    presence_penalty: float
    frequency_penalty: float
    instructions: Optional[str]
    previous_response_id: Optional[str]
    store: bool
    max_output_tokens: Optional[int]
    max_tool_calls: Optional[int]
    tools: List[Dict[str, Any]]
    tool_choice: Union[str, Dict[str, Any]]
    parallel_tool_calls: bool
    text: Dict[str, Any]
    reasoning: Dict[str, Any]
    metadata: Dict[str, str]
    user: Optional[str]
    safety_identifier: Optional[str]
    prompt_cache_key: Optional[str]
    background: bool = False
    service_tier: Literal["default"] = "default"
    top_logprobs: int = 0
    truncation: Literal["disabled"] = "disabled"


class DeletedResponse(Struct, tag_field="object", tag="response"):
    id: str
    deleted: bool = True


class ItemList(Struct, tag_field="object", tag="list"):
    data: List[Dict[str, Any]]
    first_id: Optional[str]
    last_id: Optional[str]
    has_more: bool


class _Event(_Typed):
    sequence_number: int


class _StatusEvent(_Event):
    response: ResponseObject


class Created(_StatusEvent, tag="response.created"):
    pass


class InProgress(_StatusEvent, tag="response.in_progress"):
    pass


class Completed(_StatusEvent, tag="response.completed"):
    pass


class Incomplete(_StatusEvent, tag="response.incomplete"):
    pass


class Failed(_StatusEvent, tag="response.failed"):
    pass


class ItemAdded(_Event, tag="response.output_item.added"):
    output_index: int
    item: OutputItem


class ItemDone(ItemAdded, tag="response.output_item.done"):
    pass


class _ItemEvent(_Event):
    output_index: int
    item_id: str


class ArgumentsDelta(_ItemEvent, tag="response.function_call_arguments.delta"):
    delta: str


class ArgumentsDone(_ItemEvent, tag="response.function_call_arguments.done"):
    name: str
    arguments: str


class PartAdded(_ItemEvent, tag="response.content_part.added"):
    part: Union[OutputText, ReasoningText]
    content_index: int = 0


class PartDone(PartAdded, tag="response.content_part.done"):
    pass


class ReasoningTextDelta(_ItemEvent, tag="response.reasoning_text.delta"):
    delta: str
    content_index: int = 0


class ReasoningTextDone(_ItemEvent, tag="response.reasoning_text.done"):
    text: str
    content_index: int = 0


class OutputTextDelta(ReasoningTextDelta, tag="response.output_text.delta"):
    logprobs: List[Any] = []


class OutputTextDone(ReasoningTextDone, tag="response.output_text.done"):
    logprobs: List[Any] = []


EVENTS = (
    *(Created, InProgress, Completed, Incomplete, Failed),
    *(ItemAdded, ItemDone, PartAdded, PartDone),
    *(OutputTextDelta, OutputTextDone, ReasoningTextDelta, ReasoningTextDone, ArgumentsDelta, ArgumentsDone),
)
