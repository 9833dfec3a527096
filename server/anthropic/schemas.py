"""Request bodies. pydantic evaluates these annotations, so they are spelt as Python 3.8 can."""

from typing import Any, ClassVar, Dict, List, Literal, Optional, Tuple, Union

from pydantic import Field, model_validator
from typing_extensions import Annotated

from ..http.foreign_fields import PROMPT_FIELDS, NeutralValues
from ..http.request_object import RequestObject
from ..http.unions import ByType, OrText
from ..openai.chat_schemas import MAX_TOOLS, ToolName, ToolParameters
from ..openai.schemas import SamplingRequest, whole_and_streamed_examples

_OR_TEXT = OrText(lambda text: {"type": "text", "text": text})


class Cacheable(RequestObject):
    cache_control: Optional[Dict[str, Any]] = None
    """A hint that cannot change the result. Every prefix is cached anyway."""


class TextBlockParam(Cacheable):
    type: Literal["text"]
    text: str
    parsed_output: Any = None
    """The anthropic client adds this to the replies that programs then send back."""

    neutral_values: ClassVar[NeutralValues] = {"citations": ([],)}


class Base64Source(RequestObject):
    type: Literal["base64"]
    media_type: Literal["image/jpeg", "image/png", "image/gif", "image/webp"]
    data: str


class UrlSource(RequestObject):
    type: Literal["url"]
    url: str


class ImageBlockParam(Cacheable):
    type: Literal["image"]
    source: Annotated[Union[Base64Source, UrlSource], ByType()]

    neutral_values: ClassVar[NeutralValues] = {"transformations": ({}, {"oversized_image": "downsize"})}


class ThinkingBlockParam(Cacheable):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class RedactedThinkingBlockParam(Cacheable):
    """Only Anthropic's servers can read one, so it adds nothing to the prompt."""

    type: Literal["redacted_thinking"]
    data: str


class ToolUseBlockParam(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Dict[str, Any]

    neutral_values: ClassVar[NeutralValues] = {"caller": ({"type": "direct"},)}


class ToolReferenceBlockParam(Cacheable):
    """Loads a tool that has `defer_loading`."""

    type: Literal["tool_reference"]
    tool_name: str


ResultBlock = Annotated[Union[TextBlockParam, ImageBlockParam, ToolReferenceBlockParam], ByType()]


class ToolResultBlockParam(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[List[ResultBlock], _OR_TEXT] = Field(default_factory=list)
    is_error: bool = False


BlockParam = Annotated[
    Union[
        TextBlockParam,
        ImageBlockParam,
        ThinkingBlockParam,
        RedactedThinkingBlockParam,
        ToolUseBlockParam,
        ToolResultBlockParam,
    ],
    ByType(),
]
_BLOCKS_OF_ROLE = {
    "system": ("text",),
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}


class MessageParam(RequestObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[List[BlockParam], _OR_TEXT]

    neutral_values: ClassVar[NeutralValues] = {"tool_calls": ([],)}

    @model_validator(mode="after")
    def _check_role(self) -> "MessageParam":
        for block in self.content:
            if block.type not in _BLOCKS_OF_ROLE[self.role]:
                raise ValueError(f"the role {self.role} cannot have a block of type {block.type}")
        return self


class ToolParam(Cacheable):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: Optional[str] = None
    input_schema: ToolParameters
    strict: bool = False
    defer_loading: bool = False
    eager_input_streaming: bool = False

    neutral_values: ClassVar[NeutralValues] = {
        "allowed_callers": (["direct"],),
        "input_examples": ([],),
    }


OwnTool = Annotated[ToolParam, ByType("custom", ", since Anthropic's built-in tools need its own servers")]


class ToolChoiceParam(RequestObject):
    type: Literal["auto", "any", "tool", "none"]
    name: Optional[str] = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> "ToolChoiceParam":
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("name must be given if the type is tool, and only then")
        return self


class ThinkingConfig(RequestObject):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Optional[int] = None
    """Anthropic calls it a target and not a limit. Only max_tokens ends a thought."""
    display: Literal["summarized", "omitted"] = "summarized"

    without_effect: ClassVar[Tuple[str, ...]] = ("budget_tokens",)


class OutputFormat(RequestObject):
    type: Literal["json_schema"]
    json_schema: Dict[str, Any] = Field(alias="schema")


class OutputConfig(RequestObject):
    effort: Optional[Literal["low", "medium", "high", "xhigh", "max"]] = None
    format: Optional[OutputFormat] = None

    neutral_values: ClassVar[NeutralValues] = {"task_budget": ()}


class CountTokensRequest(Cacheable):
    model: Optional[str] = None
    messages: List[MessageParam] = Field(min_length=1, fail_fast=True)
    system: Annotated[List[Annotated[TextBlockParam, ByType()]], _OR_TEXT] = Field(default_factory=list)
    tools: List[OwnTool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoiceParam = Field(default_factory=lambda: ToolChoiceParam(type="auto"))
    thinking: Optional[ThinkingConfig] = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    chat_template_kwargs: Dict[str, Any] = Field(default_factory=dict)

    # Accepted, because they cannot change the result.
    metadata: Optional[Dict[str, Any]] = None
    diagnostics: Optional[Dict[str, Any]] = None
    inference_geo: Optional[str] = None
    service_tier: Optional[str] = None
    speed: Optional[str] = None

    neutral_values: ClassVar[NeutralValues] = {
        **PROMPT_FIELDS,
        "compaction": (),
        "container": (),
        "context_management": (
            {},
            {"edits": []},
            {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        ),
        "fallbacks": ([],),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
        "thread": (),
    }
    other_names: ClassVar[Dict[str, str]] = {"output_format": "output_config.format"}


class MessagesRequest(CountTokensRequest, SamplingRequest):
    max_tokens: int = Field(ge=1)
    stop_sequences: List[str] = Field(default_factory=list, fail_fast=True)

    other_names: ClassVar[Dict[str, str]] = {"stop": "stop_sequences"}

    model_config = whole_and_streamed_examples(
        {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
    )
