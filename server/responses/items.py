"""The items of a request's `input`. pydantic evaluates these annotations, so they are spelt as Python 3.8 can.

They include what a reply's `output` holds, since clients send that back and the store reads it back.
"""

from typing import Any, ClassVar, Dict, List, Literal, Optional, Union

from pydantic import BeforeValidator, Field, field_serializer, model_validator
from typing_extensions import Annotated

from ..http.foreign_fields import NeutralValues
from ..http.request_object import RequestObject
from ..http.unions import ByType, OrText

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class InputPart(RequestObject):
    prompt_cache_breakpoint: Optional[Dict[str, Any]] = Field(None, exclude=True)
    """A hint that cannot change the result. Every prefix is cached anyway."""


class InputText(InputPart):
    type: Literal["input_text"]
    text: str


class InputImage(InputPart):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"

    neutral_values: ClassVar[NeutralValues] = {"file_id": ()}


class EarlierText(RequestObject):
    type: Literal["output_text"]
    text: str
    annotations: List[Any] = Field(default_factory=list)
    logprobs: Optional[List[Any]] = None
    parsed: Any = Field(default=None, exclude=True)
    """The openai client adds this to the replies that programs then send back."""


class EarlierRefusal(RequestObject):
    type: Literal["refusal"]
    refusal: str


Part = Annotated[Union[InputText, InputImage, EarlierText, EarlierRefusal], ByType()]
Parts = Annotated[List[Part], OrText(lambda text: {"type": "input_text", "text": text})]


class WholeItem(RequestObject):
    id: Optional[str] = Field(None, max_length=256)
    status: ItemStatus = "completed"

    neutral_values: ClassVar[NeutralValues] = {
        "async": (False,),
        "caller": ({"type": "direct"},),
    }


class MessageItem(WholeItem):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts
    phase: Optional[str] = None

    neutral_values: ClassVar[NeutralValues] = {"tool_calls": ([],)}

    @model_validator(mode="after")
    def _fit_parts_to_role(self) -> "MessageItem":
        for index, part in enumerate(self.content):
            if part.type == "input_image" and self.role != "user":
                raise ValueError("only a user message or a function's output can hold an image")
            if part.type == "input_text" and self.role == "assistant":  # as input_items must list it
                self.content[index] = EarlierText(type="output_text", text=part.text)
        return self


class ReasoningPart(RequestObject):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class ReasoningItem(WholeItem):
    type: Literal["reasoning"]
    summary: List[ReasoningPart] = Field(default_factory=list, fail_fast=True)
    content: List[ReasoningPart] = Field(default_factory=list, fail_fast=True)
    encrypted_content: Optional[str] = None


class FunctionCallItem(WholeItem):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: Optional[str] = None
    arguments: str = ""
    parsed_arguments: Any = Field(None, exclude=True)
    """The openai client adds this to the replies that programs then send back."""


class FunctionOutputItem(WholeItem):
    type: Literal["function_call_output"]
    call_id: str
    output: Parts
    name: Optional[str] = None
    namespace: Optional[str] = None

    @field_serializer("output")
    def _as_string_if_plain(self, parts: List[Part]) -> Any:
        return parts[0].text if len(parts) == 1 and parts[0].type == "input_text" else parts


class ItemReference(RequestObject):
    type: Literal["item_reference"]
    id: str


def _with_type_of_reference(body: Any) -> Any:
    """A message may leave its type out, and so may a reference."""
    is_bare_id = isinstance(body, dict) and "id" in body and not (body.get("type") or body.get("role"))
    return {**body, "type": "item_reference"} if is_bare_id else body


Item = Union[MessageItem, ReasoningItem, FunctionCallItem, FunctionOutputItem]
InputItem = Annotated[Union[Item, ItemReference], ByType("message"), BeforeValidator(_with_type_of_reference)]
