"""What the frontend takes. `LLM` and each HTTP protocol translate their own input into these types.

Errors name a field as it is spelt here or in `SamplingParams`. See field_names.py for protocols that differ.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Collection, Literal, Mapping, NamedTuple, Sequence, Union

from ..sampling.params import SamplingParams

if TYPE_CHECKING:
    from PIL.Image import Image

Prompt = Union[str, Sequence[int]]
JsonSchema = Mapping[str, Any]


@dataclass(frozen=True)
class ImagePart:
    source: str | bytes | Image
    """A data: URL, an http(s) URL, a file's content, or an image that is already open."""
    field: str
    """Where the caller's request has it, for error messages."""
    low_detail: bool = False

    @property
    def is_remote(self) -> bool:
        return isinstance(self.source, str) and self.source[:5].lower() != "data:"


@dataclass(frozen=True)
class ThoughtPart:
    """In a system message, it shows a Mistral model how to reason. An assistant's becomes `Message.reasoning`."""

    text: str
    field: str


ContentPart = Union[str, ImagePart, ThoughtPart]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON text, unless the model wrote something else or was cut off."""


@dataclass(frozen=True)
class Message:
    role: str
    """One of "system", "developer", "user", "assistant" and "tool", or another that the chat template knows."""
    content: Sequence[ContentPart] = ()
    name: str | None = None
    reasoning: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None
    """The call that a message with the role "tool" answers."""
    template_fields: Mapping[str, Any] = field(default_factory=dict)
    """Further keys that only one model's chat template knows. They reach it unchanged."""

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.content if isinstance(part, ImagePart)]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool = False
    """Enforce all of `parameters` or refuse them, even when the model is free not to call a tool."""
    definition: Mapping[str, Any] | None = None
    """The tool in the form that chat templates take, if the caller sent that form.

    Templates print it as JSON, so the order of its keys is part of the prompt.
    """


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "required", "none"] = "auto"
    name: str | None = None
    """With "required": the reply is exactly one call, to this tool."""
    parallel: bool = True
    allowed: Collection[str] | None = None
    """If given, the model is shown only the tools of these names."""


@dataclass(frozen=True)
class Conversation:
    """Everything that goes into a chat prompt."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    add_generation_prompt: bool | None = None
    """By default true, unless the final message is continued."""
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    """For chat templates that take it. With "none", those that can switch reasoning off do so."""

    @property
    def images(self) -> list[ImagePart]:
        return [image for message in self.messages for image in message.images]


@dataclass(frozen=True)
class ChatRequest:
    conversation: Conversation
    params: SamplingParams
    tool_choice: ToolChoice = ToolChoice()
    response_schema: JsonSchema | None = None
    """Constrains the answer, but lets the model call a tool instead. `params.structured_outputs` does not."""
    default_max_tokens: int | None = None
    """As in `CompletionRequest`."""
    strict_schema: bool = False
    """As in `CompletionRequest`."""


@dataclass(frozen=True)
class CompletionRequest:
    prompts: Sequence[Prompt]
    params: SamplingParams
    response_schema: JsonSchema | None = None
    add_special_tokens: bool = True
    default_max_tokens: int | None = None
    """Used if `params` has no max_tokens. Unlike max_tokens, it shrinks to fit the context."""
    suffix: str = ""
    """The text that follows the completion, for a model that can fill in the middle."""
    strict_schema: bool = False
    """Refuse a `response_schema` that can be enforced only in part."""


class Truncation(NamedTuple):
    tokens: int | None = None
    """The length to cut an input to. -1 is the model's limit, and None refuses an input over that."""
    side: str | None = None
    """Which end is cut off. None does as the model's tokenizer does."""


class EmbedRequest(NamedTuple):
    inputs: Sequence[Prompt]
    truncation: Truncation = Truncation()
    dimensions: int | None = None
    normalize: bool | None = None
    """None does as the model says."""
    prompt_name: str | None = None
    add_special_tokens: bool = True
    cache_salt: str | None = None


class ScoreRequest(NamedTuple):
    queries: Sequence[str]
    """One for all the documents, or one for each."""
    documents: Sequence[str]
    truncation: Truncation = Truncation()
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None
    use_activation: bool = True
    cache_salt: str | None = None
