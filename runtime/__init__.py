"""Runs bundles. The names below are public and documented in docs/python-api.md; the rest is internal."""

from .errors import EngineboxError, RequestError
from .llm import LLM, Result
from .params import SamplingParams
from .transcript import Completion, Logprob

__all__ = ["LLM", "Completion", "EngineboxError", "Logprob", "RequestError", "Result", "SamplingParams"]
