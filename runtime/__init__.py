"""Runs bundles. The names below are public and documented in docs/python-api.md; the rest is internal."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import EngineboxError, RequestError

if TYPE_CHECKING:
    from .frontend.deltas import Logprob
    from .frontend.request import ToolCall
    from .llm import LLM
    from .results import Completion, Embedding, Result, Score
    from .sampling.params import SamplingParams

__all__ = [
    "LLM",
    "Completion",
    "Embedding",
    "EngineboxError",
    "Logprob",
    "RequestError",
    "Result",
    "SamplingParams",
    "Score",
    "ToolCall",
]

_MODULE_OF = {
    "LLM": ".llm",
    "Completion": ".results",
    "Embedding": ".results",
    "Logprob": ".frontend.deltas",
    "Result": ".results",
    "SamplingParams": ".sampling.params",
    "Score": ".results",
    "ToolCall": ".frontend.request",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `enginebox serve` can start its engine process before NumPy loads."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name], __name__), name)
