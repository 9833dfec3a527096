"""The request's body. pydantic evaluates these annotations, so they are spelt as Python 3.8 can."""

from typing import Any, ClassVar, Dict, List, Literal, Optional, Union

from pydantic import Field, TypeAdapter, field_validator
from typing_extensions import Annotated

from ..http.foreign_fields import NeutralValues
from ..http.request_object import RequestObject
from ..http.unions import ByType, OrText
from ..openai.chat_schemas import MAX_TOOLS, Function, ReasoningEffort, ToolName
from ..openai.schemas import NamedSchema, SamplingRequest, whole_and_streamed_examples
from .items import InputItem

_ONLY_FUNCTIONS = ByType(why_not=", since this server has no hosted, built-in or free-form tools")


class FunctionTool(Function):
    type: Literal["function"]

    neutral_values: ClassVar[NeutralValues] = {
        "allowed_callers": (["direct"],),
        "async": (False,),
    }


class NamespaceTool(RequestObject):
    type: Literal["namespace"]
    name: ToolName
    description: str = Field("", max_length=1 << 16)
    """The prompt repeats it for each function."""
    tools: List[Annotated[FunctionTool, _ONLY_FUNCTIONS]] = Field(max_length=MAX_TOOLS, fail_fast=True)


class FunctionChoice(RequestObject):
    type: Literal["function"]
    name: str


class AllowedTools(RequestObject):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: List[Annotated[FunctionChoice, _ONLY_FUNCTIONS]] = Field(max_length=MAX_TOOLS, fail_fast=True)


ToolMode = Literal["auto", "required", "none"]
ToolSelection = Annotated[Union[FunctionChoice, AllowedTools], _ONLY_FUNCTIONS]
_TOOL_SELECTION: "TypeAdapter[ToolSelection]" = TypeAdapter(ToolSelection, config={"defer_build": True})


class PlainFormat(RequestObject):
    type: Literal["text", "json_object"]

    neutral_values: ClassVar[NeutralValues] = {"schema": ()}


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]
    json_schema: Dict[str, Any] = Field(alias="schema")


class TextConfig(RequestObject):
    format: Annotated[Union[PlainFormat, SchemaFormat], ByType()] = PlainFormat(type="text")

    neutral_values: ClassVar[NeutralValues] = {"verbosity": ("medium",)}


class ReasoningConfig(RequestObject):
    effort: Optional[ReasoningEffort] = None
    summary: Optional[Literal["auto", "concise", "detailed"]] = None
    """No summary is written, since the reasoning itself is returned."""

    neutral_values: ClassVar[NeutralValues] = {
        "context": ("auto",),
        "experimental": ({},),
        "generate_summary": ("auto", "concise", "detailed"),
        "mode": ("standard",),
    }


class ResponsesRequest(SamplingRequest):
    input: Annotated[List[InputItem], OrText(lambda text: {"role": "user", "content": text})] = Field(
        default_factory=list
    )
    instructions: Optional[str] = None
    previous_response_id: Optional[str] = None
    store: bool = True
    max_output_tokens: Optional[int] = Field(None, ge=1)
    tools: List[Annotated[Union[FunctionTool, NamespaceTool], _ONLY_FUNCTIONS]] = Field(
        default_factory=list, max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: Union[ToolMode, ToolSelection] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = Field(default_factory=TextConfig)
    reasoning: ReasoningConfig = Field(default_factory=ReasoningConfig)
    include: List[str] = Field(default_factory=list, fail_fast=True)
    chat_template_kwargs: Dict[str, Any] = Field(default_factory=dict)

    # Accepted, because they cannot change the result.
    metadata: Dict[str, str] = Field(default_factory=dict, max_length=16)
    user: Optional[str] = None
    safety_identifier: Optional[str] = None
    prompt_cache_key: Optional[str] = None
    prompt_cache_options: Optional[Dict[str, Any]] = None
    prompt_cache_retention: Optional[str] = None
    client_metadata: Optional[Dict[str, Any]] = None
    service_tier: Optional[str] = None
    stream_options: Optional[Dict[str, Any]] = None
    max_tool_calls: Optional[int] = None
    """It counts only the calls of hosted tools."""

    model_config = whole_and_streamed_examples({"input": "Hello", "max_output_tokens": 8})

    neutral_values: ClassVar[NeutralValues] = {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "enable_response_messages": (False,),
        "image": ({},),
        "previous_input_messages": ([],),
        "truncation": ("disabled",),
    }
    other_names: ClassVar[Dict[str, str]] = {"max_tokens": "max_output_tokens"}

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _check_tool_choice(cls, choice: Any, _: Any) -> Any:
        if isinstance(choice, dict):
            return _TOOL_SELECTION.validate_python(choice)
        if choice not in ("auto", "required", "none"):
            raise ValueError('must be "auto", "required", "none" or an object that names functions')
        return choice

    @field_validator("include")
    @classmethod
    def _check_include(cls, include: List[str]) -> List[str]:
        """Its other values add only to the items of hosted tools, which no reply has."""
        if "message.output_text.logprobs" in include:
            raise ValueError("message.output_text.logprobs is not supported. Use /v1/chat/completions")
        return include
