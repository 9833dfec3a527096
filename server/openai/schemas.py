"""Request bodies. pydantic evaluates these annotations, so they are spelt as Python 3.8 can."""

from typing import Any, ClassVar, Dict, List, Literal, Optional, Union

from pydantic import ConfigDict, Field, StrictInt, field_validator, model_validator

from ..http.foreign_fields import PROMPT_FIELDS, REPLY_FIELDS, NeutralValues
from ..http.request_object import RequestObject


def whole_and_streamed_examples(body: Dict[str, Any]) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [body, {**body, "stream": True}]})


class StreamOptions(RequestObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class NamedSchema(RequestObject):
    name: Optional[str] = None
    description: Optional[str] = None
    json_schema: Dict[str, Any] = Field(default_factory=dict, alias="schema")
    strict: bool = False
    """Refuse a schema that can be enforced only in part."""

    # A schema in the wrong place must not leave the reply unconstrained.
    neutral_values: ClassVar[NeutralValues] = {"json_schema": (), "parameters": (), "properties": ()}


class ResponseFormat(RequestObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Optional[NamedSchema] = None

    neutral_values: ClassVar[NeutralValues] = {"schema": (), "strict": (False,)}

    @model_validator(mode="after")
    def _check_schema_is_given(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema must be given if the type is json_schema, and only then")
        return self


class StructuredOutputs(RequestObject):
    json_schema: Union[Dict[str, Any], str, None] = Field(None, alias="json")
    json_object: bool = False
    regex: Optional[str] = None
    choice: Optional[List[str]] = Field(None, fail_fast=True)
    grammar: Optional[str] = None

    neutral_values: ClassVar[NeutralValues] = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False,),
        "disable_fallback": (False, True),
        "json_schema": (),
        "structural_tag": (),
        "whitespace_pattern": (),
    }


class SamplingRequest(RequestObject):
    """What the requests of all protocols take. Each protocol defines some of these, and the rest extend it."""

    model: Optional[str] = None
    stream: bool = False
    temperature: Optional[float] = None
    top_p: Optional[float] = None
    top_k: Optional[int] = None
    min_p: Optional[float] = None
    seed: Optional[int] = None
    presence_penalty: Optional[float] = None
    frequency_penalty: Optional[float] = None
    repetition_penalty: Optional[float] = None
    ignore_eos: bool = False
    cache_salt: Optional[str] = Field(None, max_length=4096)
    structured_outputs: Optional[StructuredOutputs] = None

    neutral_values: ClassVar[NeutralValues] = {**PROMPT_FIELDS, **REPLY_FIELDS}
    other_names: ClassVar[Dict[str, str]] = {
        f"guided_{kind}": f"structured_outputs.{kind}" for kind in ("json", "regex", "choice", "grammar")
    }


class GenerationRequest(SamplingRequest):
    max_tokens: Optional[int] = None
    n: int = 1
    stop: Union[str, List[str]] = Field(default_factory=list)
    logit_bias: Dict[int, float] = Field(default_factory=dict)
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: ResponseFormat = Field(default_factory=lambda: ResponseFormat(type="text"))

    # vLLM's extensions.
    min_tokens: int = 0
    stop_token_ids: List[int] = Field(default_factory=list, fail_fast=True)
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False
    use_beam_search: bool = False
    best_of: Optional[int] = None
    length_penalty: float = 1.0

    # Accepted, because they cannot change the result.
    request_id: Optional[str] = None
    user: Optional[str] = None
    metadata: Optional[Dict[str, Any]] = None
    store: Optional[bool] = None
    service_tier: Optional[str] = None
    prompt_cache_key: Optional[str] = None
    prompt_cache_retention: Optional[str] = None
    safety_identifier: Optional[str] = None
    prediction: Optional[Dict[str, Any]] = None

    other_names: ClassVar[Dict[str, str]] = {
        "max_completion_tokens": "max_tokens",
        "max_new_tokens": "max_tokens",
        "stop_sequences": "stop",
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
    echo: bool = False
    suffix: str = ""
    add_special_tokens: bool = True

    model_config = whole_and_streamed_examples({"prompt": "Once upon a time", "max_tokens": 8, "logprobs": 1})

    @field_validator("prompt", mode="plain", json_schema_input_type=Prompts)
    @classmethod
    def _as_list_of_prompts(cls, prompt: Any) -> Any:
        return as_list_of_prompts(prompt)


class GenerateRequest(GenerationRequest):
    """vLLM's plain route."""

    prompt: str
    add_special_tokens: bool = True

    @field_validator("return_token_ids")
    @classmethod
    def _check_is_off(cls, value: bool) -> bool:
        if value:
            raise ValueError("/generate replies with texts only. Use /v1/completions")
        return value


class DetokenizeRequest(RequestObject):
    model: Optional[str] = None
    tokens: List[StrictInt] = Field(fail_fast=True)


def as_list_of_prompts(prompt: Any) -> Any:
    if isinstance(prompt, str) or _is_list_of(prompt, int):
        return [prompt]
    if _is_list_of(prompt, str) or (
        isinstance(prompt, list) and all(_is_list_of(ids, int) for ids in prompt)
    ):
        return prompt
    raise ValueError("must be a string, a list of token ids, or a list of either")


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)
