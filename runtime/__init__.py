"""Runs bundles. The names below are public and documented in docs/python-api.md; the rest is internal."""

from typing import TYPE_CHECKING, Any

from .errors import EngineboxError, RequestError

if TYPE_CHECKING:
    from .frontend.output_collector import Completion, Logprob
    from .llm import LLM, Result
    from .params import SamplingParams

__all__ = ["LLM", "Completion", "EngineboxError", "Logprob", "RequestError", "Result", "SamplingParams"]


def __getattr__(name: str) -> Any:
    """On first use, so that `enginebox serve` starts its engine before it waits for NumPy to load."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import llm, params
    from .frontend import output_collector

    modules = llm, params, output_collector
    return next(getattr(module, name) for module in modules if hasattr(module, name))
