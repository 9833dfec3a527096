"""The state of requests inside an engine."""

from __future__ import annotations

from array import array
from typing import TYPE_CHECKING, Any

from ..backends.step import NO_ADAPTER, NO_STATE
from ..bundle.manifest import BLOCK_SIZE
from ..options import MAX_SPECULATIVE_TOKENS
from ..protocol import Job, PromptImage
from .blocks import chain_hash

if TYPE_CHECKING:
    from ..grammar.matcher import GrammarMatcher
    from ..sampling.penalties import TokenEdits


class Request:
    """A job's live sequences, which are scheduled and preempted together."""

    __slots__ = (
        "adapter_id",
        "batch_slots",
        "cache_key",
        "is_long",
        "job",
        "max_length",
        "resume_points",
        "scored",
        "sequences",
        "started",
        "stop_token_ids",
    )

    def __init__(
        self, job: Job, is_long: bool = False, adapter_id: int = NO_ADAPTER, adapter_digest: bytes = b""
    ) -> None:
        self.job = job
        self.adapter_id = adapter_id
        self.cache_key = job.cache_salt + adapter_digest  # requests share a prefix only if this is the same
        self.is_long = is_long  # past Geometry.short_length
        self.max_length = len(job.prompt) + job.max_tokens
        self.stop_token_ids = frozenset(job.stop_token_ids)
        # Counted against max_num_seqs, also before the prompt has been forked.
        self.batch_slots = job.beam_width or job.n
        self.scored = 1 if job.scores_prompt else len(job.prompt)  # prompt tokens that await no logprob
        self.started = False
        # The block boundaries, in order, from which later requests are likely to go on. Windows and states are kept
        # for them. A model with neither can go on from any boundary, and has none.
        self.resume_points: list[int] = []
        self.sequences = [Sequence(self, 0, list(job.prompt))]

    @property
    def is_scoring(self) -> bool:
        return self.scored < len(self.job.prompt)

    @property
    def is_streaming(self) -> bool:
        """Whether its next token is due. With recurrent layers, it may have a draft to compute again first."""
        first = self.sequences[0]
        return first.generated > 0 and first.computed > 0 and first.pending <= MAX_SPECULATIVE_TOKENS + 1

    def images_within(self, start: int, end: int) -> list[PromptImage]:
        return [image for image in self.job.images if image.start < end and start < image.end]


class Sequence:
    """Tokens, of which the first `computed` have their keys and values in `blocks`.

    While its next token is being drawn, a sequence either ends in a placeholder for that token (see
    `step.placeholder`), or has no pending tokens and sits the next step out.
    """

    __slots__ = (
        "_hashes",
        "blocks",
        "choice",
        "computed",
        "draft_state",
        "draw",
        "edits",
        "is_finished",
        "matcher",
        "next_state",
        "reply_snapshot",
        "request",
        "state",
        "tokens",
    )

    def __init__(self, request: Request, choice: int, tokens: list[int]) -> None:
        self.request = request
        self.choice = choice
        self.tokens = tokens
        self.computed = 0
        self.blocks = array("i")
        self.state = self.next_state = NO_STATE  # see recurrent_cache.py
        self.reply_snapshot = b""
        self.is_finished = False
        self.draw = b""  # the sampler's record of it
        self.edits: TokenEdits | None = None
        self.matcher: GrammarMatcher | None = None
        self.draft_state: Any = None  # belongs to the proposer
        self._hashes: list[bytes] = []

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.job.prompt)

    def sibling(self, choice: int) -> Sequence:
        """The same tokens, with none computed yet."""
        twin = Sequence(self.request, choice, list(self.tokens))
        twin._hashes = list(self._hashes)
        twin.draw = self.draw
        twin.edits = self.edits and self.edits.copy()
        twin.matcher = self.matcher and self.matcher.copy()
        return twin

    def append(self, token_id: int) -> None:
        """Takes the token that was drawn for it, in its placeholder's place if it has one."""
        if self.tokens[-1] < 0:
            self.tokens[-1] = token_id
        else:
            self.tokens.append(token_id)
        if self.edits:
            self.edits.advance(token_id)
        if self.matcher:
            self.matcher.advance(token_id)

    def block_hash(self, index: int) -> bytes:
        hashes = self._hashes
        while len(hashes) <= index:
            start = len(hashes) * BLOCK_SIZE
            previous = hashes[-1] if hashes else chain_hash(self.request.cache_key, [self.request.is_long])
            # All images of one size have the same tokens.
            for image in self.request.images_within(start, start + BLOCK_SIZE):
                previous = chain_hash(previous + image.digest, [image.start, image.columns])
            hashes.append(chain_hash(previous, self.tokens[start : start + BLOCK_SIZE]))
        return hashes[index]

    def forget_hashes(self) -> None:
        self._hashes.clear()
