"""What goes into an engine and what comes out. Plain data, so it can cross between processes."""

from __future__ import annotations

from typing import Dict, List, Literal, Optional, Tuple, Union

from msgspec import Struct

FinishReason = Literal["stop", "length"]
TopLogprobs = List[Tuple[int, float]]


class Message(Struct, tag=True, array_like=True, gc=False):
    """Messages hold no cycles, and keeping them from the collector saves it work on every token."""


class PromptImage(Message):
    """It takes `lines` runs of `columns` tokens from `start` on, and one more token after each run."""

    start: int
    lines: int
    columns: int
    digest: bytes
    patches: bytes

    @property
    def end(self) -> int:
        return self.start + self.lines * (self.columns + 1)


class Job(Message):
    """A request that has been checked against the engine's capacity, with every default filled in."""

    id: int
    prompt: List[int]
    n: int = 1
    max_tokens: int = 0
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Dict[int, float] = {}
    seed: int = 0
    stop_token_ids: List[int] = []
    logprobs: Optional[int] = None
    scores_prompt: bool = False
    beam_width: int = 0
    """0 samples; otherwise the best `n` of this many beams are the choices."""
    length_penalty: float = 1.0
    grammar: Optional[str] = None
    cache_salt: bytes = b""
    images: Tuple[PromptImage, ...] = ()
    adapter: Optional[str] = None
    """The name of a LoRA adapter that the engine has."""
    first_pooled: int = 0
    """For a model that embeds or scores: the tokens before this one are left out of the pooling."""
    second_text: int = 0
    """Where the tokens of type 1 start, if there are any."""

    @property
    def image_bytes(self) -> int:
        return sum(len(image.patches) for image in self.images)


class Abort(Message):
    job: int
    choice: Optional[int] = None
    """None ends every choice."""


class Started(Message):
    job: int
    cached_tokens: int


class Token(Message):
    job: int
    choice: int
    token_id: int
    logprob: float
    """Has meaning only if the job asked for logprobs."""
    finish_reason: Optional[FinishReason] = None
    top: Optional[TopLogprobs] = None


class Scored(Message):
    """The logprobs of the prompt's next few tokens. Its first token has none."""

    job: int
    logprobs: List[float]
    top: List[Optional[TopLogprobs]]


class Ended(Message):
    """A job that asked for no tokens is done."""

    job: int


class Pooled(Message):
    """The result of a model that embeds or scores, which ends the job."""

    job: int
    vector: bytes
    """In float32."""


class Failed(Message):
    job: int
    message: str


Event = Union[Started, Token, Scored, Ended, Pooled, Failed]


class DraftCounts(Message):
    """Since the engine started."""

    drafts: int = 0
    tokens: int = 0
    accepted: int = 0


class Load(Message):
    running: int = 0
    waiting: int = 0
    kv_cache_usage: float = 0.0
    preemptions: int = 0
    running_adapters: Tuple[str, ...] = ()
    waiting_adapters: Tuple[str, ...] = ()
    drafts: Optional[DraftCounts] = None
    """None without speculation."""
