"""How models mark their reasoning, and the names that --reasoning-parser and --tool-call-parser take.

The names are vLLM's. This module is quick to import, so they are checked before the model loads.
"""

from __future__ import annotations

from typing import NamedTuple


class ReasoningMarkers(NamedTuple):
    start: str
    end: str


THINK_TAGS = ReasoningMarkers("<think>", "</think>")
MISTRAL_THINK_TOKENS = ReasoningMarkers("[THINK]", "[/THINK]")
GEMMA_CHANNEL = ReasoningMarkers("<|channel>thought", "<channel|>")
HARMONY_ANALYSIS = ReasoningMarkers("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
GRANITE_PHRASES = ReasoningMarkers("Here is my thought process:", "Here is my response:")

REASONING_PARSERS = {
    "deepseek_r1": THINK_TAGS,
    "deepseek_v3": THINK_TAGS,
    "gemma4": GEMMA_CHANNEL,
    "glm45": THINK_TAGS,
    "glm47": THINK_TAGS,
    "granite": GRANITE_PHRASES,
    "granite_thinking_parser": THINK_TAGS,
    "mistral": MISTRAL_THINK_TOKENS,
    "openai_gptoss": HARMONY_ANALYSIS,
    "qwen3": THINK_TAGS,
}

TOOL_CALL_PARSERS = {
    "gemma4": "Gemma 4",
    "glm45": "GLM",
    "glm47": "GLM",
    "granite": "Granite",
    "granite4": "Hermes",
    "hermes": "Hermes",
    "llama3_json": "Llama 3",
    "llama4_json": "Llama 3",
    "mistral": "Mistral",
    "openai": "Harmony",
    "qwen3_coder": "Qwen XML",
    "qwen3_json": "Hermes",
    "qwen3_xml": "Qwen XML",
}
"""To the `name` of a `ToolFormat`."""
