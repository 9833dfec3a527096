"""Request bodies. pydantic evaluates these annotations, so they are spelt as Python 3.8 can."""

from typing import Any, ClassVar, Dict, List, Literal, Optional, Union

from pydantic import ConfigDict, Field, field_validator

from ...runtime.frontend import request as frontend
from ..http.foreign_fields import PROMPT_FIELDS, NeutralValues
from ..http.request_object import RequestObject
from ..openai.schemas import Prompts, as_list_of_prompts

Texts = Union[str, List[str]]


def _examples(*bodies: Dict[str, Any]) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": list(bodies)})


def _as_list_of_texts(texts: Any) -> List[str]:
    """Cohere's and Jina's clients may send a text as {"text": ...}."""
    items = texts if isinstance(texts, list) else [texts]
    items = [item["text"] if isinstance(item, dict) and item.keys() == {"text"} else item for item in items]
    if not all(isinstance(item, str) for item in items):
        raise ValueError("must be a string or a list of strings")
    return items


class PoolingRequest(RequestObject):
    model: Optional[str] = None
    truncate_prompt_tokens: Optional[int] = None
    truncation_side: Optional[Literal["left", "right"]] = None
    cache_salt: Optional[str] = Field(None, max_length=4096)

    # Accepted, because they cannot change the result.
    request_id: Optional[str] = None
    user: Optional[str] = None

    neutral_values: ClassVar[NeutralValues] = {
        **PROMPT_FIELDS,
        "add_generation_prompt": (False,),
        "add_special_tokens": (True,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "input_type": (),
        "instruction": ("",),
        "late_chunking_params": (),
        "output_dimension": (),
        "padding": ("do_not_pad",),
        "priority": (0,),
        "rank_fields": (["text"],),
        "task": (),
    }

    @property
    def truncation(self) -> frontend.Truncation:
        return frontend.Truncation(self.truncate_prompt_tokens, self.truncation_side)


class EmbeddingRequest(PoolingRequest):
    input: List[Union[str, List[int]]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Optional[int] = None
    normalize: Optional[bool] = None
    add_special_tokens: bool = True
    prompt_name: Optional[str] = None

    other_names: ClassVar[Dict[str, str]] = {"use_activation": "normalize"}

    model_config = _examples(
        {"input": "Tides follow the moon."}, {"input": ["Low tide", "High tide"], "encoding_format": "base64"}
    )

    @field_validator("input", mode="plain", json_schema_input_type=Prompts)
    @classmethod
    def _check_input(cls, given: Any) -> Any:
        return as_list_of_prompts(given)

    def translated(self) -> frontend.EmbedRequest:
        return frontend.EmbedRequest(
            self.input,
            self.truncation,
            self.dimensions,
            self.normalize,
            self.prompt_name,
            self.add_special_tokens,
            self.cache_salt,
        )


class ScoringRequest(PoolingRequest):
    documents: List[str]
    use_activation: bool = True
    max_tokens_per_query: int = Field(0, ge=0)
    max_tokens_per_doc: int = Field(0, ge=0)

    other_names: ClassVar[Dict[str, str]] = dict.fromkeys(("activation", "softmax"), "use_activation")

    @field_validator("queries", "documents", mode="plain", json_schema_input_type=Texts, check_fields=False)
    @classmethod
    def _check_texts(cls, texts: Any) -> List[str]:
        return _as_list_of_texts(texts)

    def _against(self, queries: List[str]) -> frontend.ScoreRequest:
        return frontend.ScoreRequest(
            queries,
            self.documents,
            self.truncation,
            self.max_tokens_per_query,
            self.max_tokens_per_doc,
            self.use_activation,
            self.cache_salt,
        )


class ScoreRequest(ScoringRequest):
    """`text_1` and `data_1` are other names for `queries`, and `text_2`, `data_2` and `items` for `documents`."""

    queries: List[str]
    encoding_format: Literal["float"] = "float"

    model_config = _examples({"queries": "What moves the sea?", "documents": ["The moon.", "A lighthouse."]})

    other_names: ClassVar[Dict[str, str]] = {
        **dict.fromkeys(("text_1", "data_1"), "queries"),
        **dict.fromkeys(("text_2", "data_2", "items"), "documents"),
    }

    def translated(self) -> frontend.ScoreRequest:
        return self._against(self.queries)


class RerankRequest(ScoringRequest):
    query: str
    top_n: int = Field(0, ge=0)
    return_documents: bool = True

    other_names: ClassVar[Dict[str, str]] = {"top_k": "top_n"}

    model_config = _examples(
        {"query": "What moves the sea?", "documents": ["A lighthouse.", "The moon."], "top_n": 1}
    )

    def translated(self) -> frontend.ScoreRequest:
        return self._against([self.query])
