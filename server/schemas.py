"""Request bodies. pydantic evaluates these annotations, so they are spelt as Python 3.8 can."""

from typing import Any, ClassVar, Dict, List, Literal, Optional, Tuple, Union

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator


class Strict(BaseModel):
    """A field that is not declared is refused by name, unless it asks for nothing."""

    model_config = ConfigDict(extra="forbid")

    neutral_values: ClassVar[Dict[str, Tuple[Any, ...]]] = {}
    """Undeclared fields that clients send anyway, with the values that would change nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {
            name: value
            for name, value in body.items()
            if value is not None and value not in cls.neutral_values.get(name, ())
        }


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: bool = False


class GenerationRequest(Strict):
    model: Optional[str] = None
    max_tokens: Optional[int] = None
    temperature: Optional[float] = None
    top_p: Optional[float] = None
    n: int = 1
    seed: Optional[int] = None
    stop: Union[str, List[str]] = Field(default_factory=list)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Dict[int, float] = Field(default_factory=dict)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    # vLLM's extensions.
    top_k: Optional[int] = None
    min_p: Optional[float] = None
    repetition_penalty: Optional[float] = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: List[int] = Field(default_factory=list)
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False

    # Accepted, because they cannot change the result.
    user: Optional[str] = None
    metadata: Optional[Dict[str, Any]] = None
    store: Optional[bool] = None
    service_tier: Optional[str] = None
    prompt_cache_key: Optional[str] = None
    safety_identifier: Optional[str] = None

    neutral_values: ClassVar[Dict[str, Tuple[Any, ...]]] = {
        "best_of": (1,),
        "echo": (False,),
        "length_penalty": (1,),
        "modalities": (["text"],),
        "parallel_tool_calls": (True, False),
        "response_format": ({"type": "text"},),
        "suffix": ("",),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "use_beam_search": (False,),
    }

    @field_validator("stop", mode="plain", json_schema_input_type=Union[str, List[str]])
    @classmethod
    def _check_stop(cls, stop: Any) -> Any:
        if isinstance(stop, str) or _is_list_of(stop, str):
            return stop or []
        raise ValueError("must be a string or a list of strings")


Prompts = Union[str, List[str], List[int], List[List[int]]]


class CompletionRequest(GenerationRequest):
    prompt: List[Union[str, List[int]]]
    logprobs: Optional[int] = None
    add_special_tokens: bool = True

    @field_validator("prompt", mode="plain", json_schema_input_type=Prompts)
    @classmethod
    def _as_list_of_prompts(cls, prompt: Any) -> Any:
        if isinstance(prompt, str) or _is_list_of(prompt, int):
            return [prompt]
        if _is_list_of(prompt, str) or (
            isinstance(prompt, list) and all(_is_list_of(ids, int) for ids in prompt)
        ):
            return prompt
        raise ValueError("must be a string, a list of token ids, or a list of either")


class TextPart(Strict):
    type: Literal["text"]
    text: str


class ChatMessage(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: List[TextPart]
    name: Optional[str] = None
    tool_call_id: Optional[str] = None

    neutral_values: ClassVar[Dict[str, Tuple[Any, ...]]] = {"annotations": ([],), "tool_calls": ([],)}

    @field_validator("content", mode="before", json_schema_input_type=Union[str, List[TextPart]])
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_template(self) -> Dict[str, Any]:
        message = self.model_dump(exclude_none=True, exclude={"content"})
        message["content"] = "\n".join(part.text for part in self.content)
        if self.role == "developer":  # OpenAI's newer name, which templates do not know
            message["role"] = "system"
        return message


class ChatRequest(GenerationRequest):
    messages: List[ChatMessage] = Field(min_length=1)
    max_completion_tokens: Optional[int] = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Optional[int] = Field(None, ge=0, le=20)
    add_generation_prompt: bool = True
    chat_template_kwargs: Dict[str, Any] = Field(default_factory=dict)


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)
