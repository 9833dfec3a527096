"""The sampling parameters of one request, and their valid ranges."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Mapping, Sequence

from ..errors import RequestError

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 32
MAX_STOP_CHARS = 1024

_INTEGER_RANGES: dict[str, tuple[float, float]] = {
    "n": (1, MAX_CHOICES),
    "best_of": (1, MAX_CHOICES),
    "max_tokens": (0, math.inf),
    "min_tokens": (0, math.inf),
    "top_k": (-1, math.inf),
    "logprobs": (0, MAX_LOGPROBS),
    "seed": (-(2**63), 2**64 - 1),
}
_REAL_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "length_penalty": (-10, 10),
}
# Beam search takes the likeliest tokens and sees no text, so these may only have values that do nothing.
_NEUTRAL_FOR_BEAMS: dict[str, tuple[Any, ...]] = {
    "temperature": (None, 0, 1),
    "top_k": (None, -1, 0),
    "top_p": (None, 1),
    "min_p": (None, 0),
    "stop": ((), []),
}


@dataclass(frozen=True)
class SamplingParams:
    """Pass these by keyword. A sampling field left as None takes the checkpoint's default."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = 0.0
    frequency_penalty: float | None = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    n: int = 1
    min_tokens: int = 0
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    echo: bool = False
    use_beam_search: bool = False
    best_of: int | None = None
    length_penalty: float = 1.0
    structured_outputs: Mapping[str, Any] | None = None
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        for name, bounds in _INTEGER_RANGES.items():
            _check_number(name, getattr(self, name), Integral, *bounds)
        for name, bounds in _REAL_RANGES.items():
            _check_number(name, getattr(self, name), Real, *bounds)
        for bias in self.logit_bias.values():
            _check_number("logit_bias", bias, Real, -100, 100)
        if len(self.stop_strings) > MAX_STOPS:
            raise RequestError(
                f"stop has {len(self.stop_strings)} strings; the limit is {MAX_STOPS}.", "stop"
            )
        if not all(0 < len(stop) <= MAX_STOP_CHARS for stop in self.stop_strings):
            raise RequestError(f"Each stop string must have 1 to {MAX_STOP_CHARS} characters.", "stop")
        if self.max_tokens == 0 and (not self.echo or self.use_beam_search):
            raise RequestError(
                "max_tokens must be at least 1. It may be 0 only with echo, and without beam search.",
                "max_tokens",
            )
        if self.use_beam_search:
            self._check_for_beams()
        elif self.best_of not in (None, self.n):
            raise RequestError("best_of must equal n, unless it is the width for use_beam_search.", "best_of")
        elif self.length_penalty != 1:
            raise RequestError("length_penalty needs use_beam_search to be true.", "length_penalty")

    def _check_for_beams(self) -> None:
        for name, neutral in _NEUTRAL_FOR_BEAMS.items():
            if getattr(self, name) not in neutral:
                raise RequestError(f"{name} cannot be used with use_beam_search. Leave it out.", name)
        if self.width < self.n:
            raise RequestError(f"best_of is {self.best_of}, but must be at least n ({self.n}).", "best_of")

    @property
    def width(self) -> int:
        """How many sequences run at once: the choices, or the beams."""
        return self.best_of or self.n

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)


def _check_number(name: str, value: Any, kind: type, lowest: float, highest: float) -> None:
    if value is None:
        return
    is_number = isinstance(value, kind)
    if not (is_number and lowest <= value <= highest):
        what = "an integer" if kind is Integral else "a number"
        bounds = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
        raise RequestError(f"{name} must be {what} {bounds}, not {value!r}.", name)
