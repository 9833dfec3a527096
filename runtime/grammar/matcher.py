"""Masks the tokens that a grammar forbids, using llguidance."""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING, Any

from ..bundle.bundle import Bundle
from ..bundle.manifest import Manifest
from ..errors import RequestError

if TYPE_CHECKING:
    from ..text.tokenizer import Tokenizer


def import_llguidance(field: str) -> Any:
    try:
        import llguidance
    except ImportError:
        raise RequestError(
            f"{field} needs llguidance, which this Python {sys.version_info[0]}.{sys.version_info[1]} does not "
            "have. Leave it out, or install enginebox on Python 3.10 or later.",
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
        matcher = import_llguidance(field).LLMatcher(self._vocabulary(field), grammar, log_level=0)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            reason = " ".join(matcher.get_error().split("<state>")[0].split())
            raise RequestError(f"{field} cannot be enforced: {reason}", field)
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
