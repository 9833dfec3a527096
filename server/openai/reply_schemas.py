"""Reply bodies. They are what is sent, and also what /openapi.json describes. A field that is UNSET is left out.

msgspec evaluates these annotations, so they are spelt as Python 3.8 can.
"""

from typing import Dict, List, Literal, Optional, Union

from msgspec import UNSET, Struct, UnsetType

from ...runtime.bundle.manifest import Task
from ...runtime.frontend.deltas import FinishReason


class PromptTokensDetails(Struct):
    cached_tokens: int


class CompletionTokensDetails(Struct):
    reasoning_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: Union[CompletionTokensDetails, UnsetType] = UNSET


class _Reply(Struct, tag_field="object"):
    id: str
    created: int
    model: str


class CompletionLogprobs(Struct):
    tokens: List[str]
    token_logprobs: List[Optional[float]]
    top_logprobs: List[Optional[Dict[str, Optional[float]]]]
    text_offset: List[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: Optional[CompletionLogprobs]
    finish_reason: Optional[FinishReason]
    token_ids: Union[List[int], UnsetType] = UNSET
    prompt_token_ids: Union[List[int], UnsetType] = UNSET


class Completion(_Reply, tag="text_completion"):
    choices: List[CompletionChoice]
    usage: Usage


class CompletionChunk(_Reply, tag="text_completion"):
    choices: List[CompletionChoice]
    usage: Union[Usage, UnsetType, None] = UNSET


class TopLogprob(Struct):
    token: str
    logprob: Optional[float]
    bytes: List[int]


class TokenLogprob(TopLogprob):
    top_logprobs: List[TopLogprob]


class ChatLogprobs(Struct):
    content: List[TokenLogprob]
    refusal: None


class ReplyFunction(Struct):
    name: str
    arguments: str


class ReplyToolCall(Struct, tag_field="type", tag="function"):
    id: str
    function: ReplyFunction


class ReplyMessage(Struct):
    role: Literal["assistant"]
    content: Optional[str]
    refusal: None
    reasoning: Union[str, UnsetType] = UNSET
    reasoning_content: Union[str, UnsetType] = UNSET
    tool_calls: Union[List[ReplyToolCall], UnsetType] = UNSET


class ChatChoice(Struct):
    index: int
    message: ReplyMessage
    logprobs: Optional[ChatLogprobs]
    finish_reason: Optional[FinishReason]
    token_ids: Union[List[int], UnsetType] = UNSET


class ChatCompletion(_Reply, tag="chat.completion"):
    choices: List[ChatChoice]
    usage: Usage
    prompt_token_ids: Union[List[int], UnsetType] = UNSET


class ChunkFunction(Struct, kw_only=True):
    name: Union[str, UnsetType] = UNSET
    arguments: str


class ChunkToolCall(Struct, kw_only=True):
    """Only a call's first chunk has its id, type and name."""

    index: int
    id: Union[str, UnsetType] = UNSET
    type: Union[Literal["function"], UnsetType] = UNSET
    function: ChunkFunction


class ChunkDelta(Struct):
    role: Union[Literal["assistant"], UnsetType] = UNSET
    content: Union[str, UnsetType] = UNSET
    reasoning: Union[str, UnsetType] = UNSET
    reasoning_content: Union[str, UnsetType] = UNSET
    tool_calls: Union[List[ChunkToolCall], UnsetType] = UNSET


class ChunkChoice(Struct):
    index: int
    delta: ChunkDelta
    logprobs: Optional[ChatLogprobs]
    finish_reason: Optional[FinishReason]
    token_ids: Union[List[int], UnsetType] = UNSET


class ChatCompletionChunk(_Reply, tag="chat.completion.chunk"):
    choices: List[ChunkChoice]
    usage: Union[Usage, UnsetType, None] = UNSET
    prompt_token_ids: Union[List[int], UnsetType] = UNSET


class GenerateResponse(Struct):
    text: List[str]


class TokenizeResponse(Struct):
    count: int
    max_model_len: int
    tokens: List[int]
    token_strs: Optional[List[Optional[str]]]


class DetokenizeResponse(Struct):
    prompt: str


class TokenizerInfo(Struct, omit_defaults=True):
    """As in tokenizer_config.json. The special tokens, such as `eos_token`, are further keys."""

    tokenizer_class: str
    model_max_length: int
    chat_template: Optional[str] = None


class Model(Struct, tag_field="object", tag="model", omit_defaults=True):
    id: str
    created: int
    owned_by: str
    task: Task
    max_model_len: int
    parent: Optional[str] = None


class ModelList(Struct, tag_field="object", tag="list"):
    data: List[Model]
