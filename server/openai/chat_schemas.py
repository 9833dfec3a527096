"""Request bodies that hold a conversation. pydantic evaluates the annotations, so they are spelt as Python 3.8 can."""

from typing import Any, ClassVar, Dict, List, Literal, Optional, Union

from pydantic import AfterValidator, Field, PrivateAttr, TypeAdapter, field_validator, model_validator
from typing_extensions import Annotated

from ...runtime.frontend.chat_dicts import TOOL_NAME_PATTERN
from ...runtime.grammar.json_schema import without_nulls
from ..http.foreign_fields import PROMPT_FIELDS, NeutralValues
from ..http.request_object import RequestObject
from ..http.unions import ByType
from .schemas import GenerationRequest, whole_and_streamed_examples

MAX_TOOLS = 128

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ImageUrl(RequestObject):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _from_bare_url(cls, body: Any) -> Any:
        return {"url": body} if isinstance(body, str) else body


class ContentPart(RequestObject):
    type: Literal["text", "refusal", "image_url", "thinking"]
    image_url: Optional[ImageUrl] = None
    text: Optional[str] = None
    refusal: Optional[str] = None
    thinking: Optional[str] = None
    """Mistral's form of reasoning."""
    closed: Optional[bool] = None
    """Whether the thought has ended, which it must have."""
    cache_control: Optional[Dict[str, Any]] = Field(None, exclude=True)
    """A hint that some clients send. It cannot change the result."""

    @model_validator(mode="after")
    def _check_content(self) -> "ContentPart":
        if {"text", "refusal", "image_url", "thinking"} & self.model_fields_set != {self.type}:
            raise ValueError(
                f"a part of type {self.type} must have the field {self.type}, and no other content"
            )
        return self


class CalledFunction(RequestObject):
    name: str
    arguments: str = ""
    parsed_arguments: Any = Field(None, exclude=True)
    """The openai client adds this to the replies that programs then send back."""


class ToolCall(RequestObject):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: Optional[int] = None


class ChatMessage(RequestObject):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: List[ContentPart] = Field(default_factory=list, fail_fast=True)
    name: Optional[str] = None
    tool_call_id: Optional[str] = None
    tool_calls: List[ToolCall] = Field(default_factory=list, fail_fast=True)
    reasoning_content: Optional[str] = None
    reasoning: Optional[str] = None
    """vLLM's newer name for it."""
    refusal: Optional[str] = None
    parsed: Any = Field(None, exclude=True)
    """The openai client adds this to the replies that programs then send back."""

    neutral_values: ClassVar[NeutralValues] = {
        "annotations": ([],),
        "audio": (),
        "function_call": (),
        "prefix": (False,),
        "provider_specific_fields": ({},),
        "tools": ([],),
    }

    @field_validator("content", mode="before", json_schema_input_type=Union[str, List[ContentPart]])
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _check_role(self) -> "ChatMessage":
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant message can have tool_calls")
        if self.role != "user" and any(part.image_url for part in self.content):
            raise ValueError("only a user message can hold an image")
        return self


def _as_object_schema(schema: Dict[str, Any]) -> Dict[str, Any]:
    schema = without_nulls(schema)
    if schema.get("type", "object") != "object":
        raise ValueError("must be the schema of an object")
    return schema


ToolName = Annotated[str, Field(pattern=TOOL_NAME_PATTERN)]
ToolParameters = Annotated[Dict[str, Any], AfterValidator(_as_object_schema)]


class Function(RequestObject):
    name: ToolName
    description: Optional[str] = None
    parameters: Optional[ToolParameters] = None
    strict: bool = False

    neutral_values: ClassVar[NeutralValues] = {"defer_loading": (False,), "input_schema": ()}


class Tool(RequestObject):
    type: Literal["function"]
    function: Function
    _sent: Dict[str, Any] = PrivateAttr()

    neutral_values: ClassVar[NeutralValues] = {
        "defer_loading": (False,),
        "parameters": (),
        "strict": (False,),
    }

    @model_validator(mode="wrap")
    @classmethod
    def _remember(cls, body: Any, validate: Any) -> Any:
        tool = validate(body)
        tool._sent = body
        return tool

    @property
    def as_sent(self) -> Dict[str, Any]:
        """Its known keys in the client's order, which a chat template copies into the prompt."""
        function = {
            key: value for key, value in self._sent["function"].items() if key in Function.model_fields
        }
        known = {key: value for key, value in self._sent.items() if key in Tool.model_fields}
        return {**known, "function": function}


class FunctionName(RequestObject):
    name: str


class NamedToolChoice(RequestObject):
    type: Literal["function"]
    function: FunctionName


class AllowedToolList(RequestObject):
    mode: Literal["auto", "required"]
    tools: List[NamedToolChoice] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedToolChoice(RequestObject):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedToolList


ToolSelection = Annotated[Union[NamedToolChoice, AllowedToolChoice], ByType()]
ToolChoice = Union[Literal["auto", "required", "none"], ToolSelection]
_TOOL_SELECTION: "TypeAdapter[ToolSelection]" = TypeAdapter(ToolSelection, config={"defer_build": True})


class Conversation(RequestObject):
    messages: List[ChatMessage] = Field(min_length=1, fail_fast=True)
    tools: List[Tool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    add_generation_prompt: Optional[bool] = None
    """By default true, unless the last message is continued."""
    continue_final_message: bool = False
    chat_template_kwargs: Dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: Optional[ReasoningEffort] = None

    neutral_values: ClassVar[NeutralValues] = PROMPT_FIELDS


class ChatRequest(GenerationRequest, Conversation):
    max_tokens: Optional[int] = Field(None, ge=1)
    max_completion_tokens: Optional[int] = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Optional[int] = Field(None, ge=0, le=20)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    model_config = whole_and_streamed_examples(
        {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
    )

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _check_tool_choice(cls, choice: Any, _: Any) -> Any:
        if isinstance(choice, dict):
            return _TOOL_SELECTION.validate_python(choice)
        if choice not in ("auto", "required", "none"):
            raise ValueError('must be "auto", "required", "none" or an object that names functions')
        return choice


class TokenizeRequest(Conversation):
    model: Optional[str] = None
    prompt: Optional[str] = None
    messages: List[ChatMessage] = Field(default_factory=list, fail_fast=True)
    add_special_tokens: Optional[bool] = None
    """By default true for a prompt. A chat template writes its own."""
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_one_input(self) -> "TokenizeRequest":
        if (self.prompt is None) == (not self.messages):
            raise ValueError("must have either prompt or messages")
        if self.messages and self.add_special_tokens:
            raise ValueError("add_special_tokens is for a prompt, since the chat template writes its own")
        if self.prompt is not None and (
            self.tools or self.chat_template_kwargs or self.continue_final_message
        ):
            raise ValueError("tools, chat_template_kwargs and continue_final_message need messages")
        return self
