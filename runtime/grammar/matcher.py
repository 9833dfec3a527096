"""Masks the tokens that a grammar forbids, using llguidance."""

from __future__ import annotations

import os
import re
import sys
import threading
from concurrent import futures
from typing import TYPE_CHECKING, Any, Callable

from ..bundle.bundle import Bundle
from ..bundle.manifest import Manifest
from ..errors import RequestError

if TYPE_CHECKING:
    from ..text.tokenizer import Tokenizer

# llguidance's defaults are too low for an object with 500 optional properties, and for GBNF that is read by
# the character. These still bound the work for one mask.
_PARSER_LIMITS = {"max_items_in_row": 20_000, "step_max_items": 1_000_000}

# llguidance follows a chain of rules or $refs by recursion, and overflowing the stack would end the process.
# This holds the longest chain that fits in a grammar. Pages that are not touched cost no memory.
_COMPILER_STACK_BYTES = 512 << 20
_stack_size_lock = threading.Lock()

_DIAGNOSTICS = re.compile("<state>|<backtrace>")
_LONGEST_REASON = 500
# What llguidance says of its own options and internals, and what a caller can do instead.
_REWORDED = {
    "coerce_one_of": "oneOf works only where its branches plainly exclude each other. Use anyOf.",
    "symbols.len()": "it expands to too many rules. Make it smaller.",
}


def import_llguidance(field: str) -> Any:
    # Under RUST_BACKTRACE, an error takes a backtrace at every rule that it passes, which can take minutes.
    os.environ.setdefault("RUST_LIB_BACKTRACE", "0")
    try:
        import llguidance
    except ImportError:
        is_too_old = sys.version_info < (3, 10)
        way_out = (
            "install enginebox on Python 3.10 or later." if is_too_old else "run pip install llguidance."
        )
        raise RequestError(
            f"{field} needs llguidance, which this Python {sys.version_info[0]}.{sys.version_info[1]} does not "
            f"have. Leave it out, or {way_out}",
            field,
        ) from None
    return llguidance


class GrammarMatcher:
    """One sequence's place in a grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def copy(self) -> GrammarMatcher:
        return GrammarMatcher(self._matcher.deep_copy())

    def allowed_tokens(self) -> bytes:
        """A bit for each token, from the lowest bit of the first byte on."""
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def allows(self, token_id: int) -> bool:
        return self._matcher.validate_tokens([token_id]) == 1

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            # After its first line comes the text so far, which must stay out of logs.
            raise ValueError(f"the grammar failed: {self._matcher.get_error().splitlines()[0]}")


class GrammarCompiler:
    """Compiles grammars for one vocabulary. That takes up to seconds, so call it from a spare thread."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._tokenizer: Any = None
        self._lock = threading.Lock()

    def compile(self, grammar: str, field: str = "structured_outputs") -> GrammarMatcher:
        llguidance, vocabulary = import_llguidance(field), self._vocabulary(field)
        limits = llguidance.LLParserLimits(**_PARSER_LIMITS)
        matcher = _on_large_stack(
            lambda: llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        )
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise RequestError(f"{field} cannot be enforced: {_reason(matcher.get_error())}", field)
        return GrammarMatcher(matcher)

    def _vocabulary(self, field: str) -> Any:
        manifest = self._bundle.manifest
        if not manifest.generation.eos_token_ids:
            raise RequestError(f"{field} needs a model with an end-of-text token, and this has none.", field)
        with self._lock:
            if self._tokenizer is None:
                llguidance = import_llguidance(field)
                vocabulary = _Vocabulary(self._open_tokenizer(), manifest)
                self._tokenizer = llguidance.LLTokenizer(
                    llguidance.TokenizerWrapper(vocabulary), eos_token=list(manifest.generation.eos_token_ids)
                )
            return self._tokenizer

    def _open_tokenizer(self) -> Tokenizer:
        from ..text.tokenizer import Tokenizer  # the engine's process has no other use for one

        return Tokenizer(self._bundle)


def schema_error(schema: str, field: str) -> str:
    """What llguidance has against a JSON Schema, if anything."""
    llguidance = import_llguidance(field)
    grammar = f'{{"grammars": [{{"json_schema": {schema}}}]}}'
    return _on_large_stack(lambda: llguidance.LLMatcher.validate_grammar(grammar))


def _on_large_stack(function: Callable[[], Any]) -> Any:
    with futures.ThreadPoolExecutor(1, "grammar-compiler") as executor:
        with _stack_size_lock:
            usual_size = threading.stack_size(_COMPILER_STACK_BYTES)
            try:
                result = executor.submit(function)
            finally:
                threading.stack_size(usual_size)
        return result.result()


def _reason(error: str) -> str:
    reason = " ".join(_DIAGNOSTICS.split(error)[0].split())
    if len(reason) > _LONGEST_REASON:  # it quotes the grammar
        reason = f"{reason[: _LONGEST_REASON // 2]} ... {reason[-_LONGEST_REASON // 2 :]}"
    return next((ours for theirs, ours in _REWORDED.items() if theirs in reason), reason)


class _Vocabulary:
    """Our own spelling of each token, so that a grammar sees the very text that a reply will have."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, manifest: Manifest) -> None:
        count = max(manifest.vocabulary.token_count, max(manifest.generation.eos_token_ids) + 1)
        self.eos_token_id = manifest.generation.eos_token_ids[0]
        # A stop token is no part of the text either.
        special = {*tokenizer.control_tokens, *manifest.generation.eos_token_ids}
        self.special_token_ids = sorted(token for token in special if token < count)
        self.tokens = list(map(tokenizer.token_bytes, range(count)))
        self._single_bytes = {
            spelling[0]: token
            for token, spelling in enumerate(self.tokens)
            if len(spelling) == 1 and token not in special
        }

    def __call__(self, text: bytes) -> list[int]:
        """llguidance insists on an encoder, though our grammars never have it force tokens."""
        return [self._single_bytes[byte] for byte in text if byte in self._single_bytes]
