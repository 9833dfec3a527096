"""Where a reply stands with its reasoning when it starts, and whether a grammar leaves room for that."""

from __future__ import annotations

from ..text.tokenizer import Tokenizer
from .markup import (
    GEMMA_CHANNEL,
    GRANITE_PHRASES,
    HARMONY_ANALYSIS,
    MISTRAL_THINK_TOKENS,
    THINK_TAGS,
    ReasoningMarkers,
)
from .reply_parser import Expectation
from .request import ChatRequest, Conversation


def reasoning_markers(tokenizer: Tokenizer, template: str) -> ReasoningMarkers:
    if "<|channel|>" in template and "<|message|>" in template:
        return HARMONY_ANALYSIS
    if GEMMA_CHANNEL.end in template:
        return GEMMA_CHANNEL
    if GRANITE_PHRASES.start in template:
        return GRANITE_PHRASES
    start = MISTRAL_THINK_TOKENS.start
    is_known = start in template or tokenizer.single_token_id(start) is not None
    return MISTRAL_THINK_TOKENS if is_known and THINK_TAGS.start not in template else THINK_TAGS


def expectation_after(
    prompt: list[int], conversation: Conversation, markers: ReasoningMarkers, tokenizer: Tokenizer
) -> Expectation:
    prefill = _prefill(conversation)
    # Enough tokens for the prefill and a marker, even spelt one byte at a time, and for whitespace between them.
    token_count = len(prefill.encode(errors="replace")) + 2 * len(markers.end)
    ending = tokenizer.decode(prompt[-token_count:]).rstrip()
    if ending.endswith(markers.start):
        return Expectation(markers, is_thinking=True)
    if not prefill.strip():
        # In Harmony, what closes a thought also ends every prompt.
        return Expectation(markers, may_think=markers == HARMONY_ANALYSIS or not ending.endswith(markers.end))
    opened_by_template = ending.rpartition(prefill.strip())[0].rstrip().endswith(markers.start)
    if markers.end not in prefill and (opened_by_template or prefill.lstrip().startswith(markers.start)):
        return Expectation(markers, is_thinking=True, continues_thought=True)
    return Expectation(markers, may_think=False, answer_so_far=prefill.rpartition(markers.end)[2])


def may_reason(expected: Expectation, model_reasons: bool) -> bool:
    """Whether a grammar should leave room for reasoning before its answer."""
    return expected.is_thinking or (expected.may_think and model_reasons)


def grammar_has_marker(request: ChatRequest, marker: str, tokenizer: Tokenizer) -> bool:
    """A grammar that closes the thought itself, or opens the answer, was written for the whole reply."""
    demand = request.params.structured_outputs or {}
    written = str([demand.get(kind) for kind in ("choice", "regex", "grammar")]).replace("\\", "")
    return marker in written or f"<[{tokenizer.single_token_id(marker)}]>" in written


def _prefill(conversation: Conversation) -> str:
    if not conversation.continue_final_message:
        return ""
    return "\n".join(part for part in conversation.messages[-1].content if isinstance(part, str))
