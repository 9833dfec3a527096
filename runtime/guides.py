"""Holds a sequence to a grammar, with llguidance."""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING, Any

from .bundle import TOKENIZER, Bundle
from .errors import RequestError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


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


class Guide:
    """One sequence's place in a grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def copy(self) -> Guide:
        return Guide(self._matcher.deep_copy())

    def forbid(self, scores: NDArray[np.float32]) -> None:
        import numpy as np  # only the engine's process comes here, and the server's starts sooner without it

        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        scores[allowed[: len(scores)] == 0] = -np.inf

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            # After its first line comes the text so far, which must stay out of logs.
            raise ValueError(f"the grammar failed: {self._matcher.get_error().splitlines()[0]}")


class Guides:
    """Compiles grammars for one vocabulary. That takes up to seconds, so call it from a spare thread."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._tokenizer: Any = None
        self._lock = threading.Lock()

    def compile(self, grammar: str, field: str = "structured_outputs") -> Guide:
        matcher = import_llguidance(field).LLMatcher(self._vocabulary(field), grammar, log_level=0)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            reason = " ".join(matcher.get_error().split("<state>")[0].split())
            raise RequestError(f"{field} cannot be enforced: {reason}", field)
        return Guide(matcher)

    def _vocabulary(self, field: str) -> Any:
        manifest = self._bundle.manifest
        if not manifest.generation.eos_token_ids:
            raise RequestError(f"{field} needs a model with an end-of-text token, and this has none.", field)
        with self._lock:
            if self._tokenizer is None:
                try:
                    self._tokenizer = import_llguidance(field).LLTokenizer(
                        (self._bundle.path / TOKENIZER).read_text(encoding="utf-8"),
                        n_vocab=manifest.vocabulary.token_count,
                        eos_token=list(manifest.generation.eos_token_ids),
                    )
                except ValueError as error:
                    message = f"{field} cannot be enforced with this model's tokenizer: {error}"
                    raise RequestError(message, field) from None
            return self._tokenizer
