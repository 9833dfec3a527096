"""Turns a prompt and its parameters into a job, or refuses them. An admitted job can always finish."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import random
from numbers import Integral
from typing import Any, Iterable, Mapping, Sequence, TypeVar

import msgspec

from ..backends.kv_room import blocks_per_choice, longest_sequence, shared_prompt_blocks
from ..bundle.manifest import BLOCK_SIZE, Manifest
from ..errors import RequestError
from ..options import Capacity
from ..protocol import Job, PromptImage
from ..sampling.defaults import NEUTRAL_SAMPLING
from ..sampling.params import SamplingParams

_Value = TypeVar("_Value")


class Admission:
    def __init__(
        self,
        manifest: Manifest,
        capacity: Capacity,
        seed: int | None = None,
        sampling: Mapping[str, Any] | None = None,
    ) -> None:
        """`sampling` is from `sampling_defaults`."""
        self._defaults = {
            **NEUTRAL_SAMPLING,
            **msgspec.structs.asdict(manifest.generation),
            **(sampling or {}),
        }
        more_ids = self._defaults.get("eos_token_id", ())
        _check_ids(more_ids, manifest.vocabulary.token_count, "The generation config's eos_token_id")
        self._eos_token_ids = [*manifest.generation.eos_token_ids, *more_ids]
        self._manifest = manifest
        self._capacity = capacity
        self._longest_sequence = longest_sequence(capacity)
        self._seeds = random.Random(seed)
        self._ids = itertools.count()

    def admit(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        prompt_field: str = "prompt",
        default_max_tokens: int | None = None,
        grammar: str | None = None,
        images: Sequence[PromptImage] = (),
    ) -> Job:
        self._check_width(params)
        if grammar:
            _check_for_grammar(params)
        if longest := self._defaults.get("max_new_tokens"):  # as in vLLM, both the default and a limit
            default_max_tokens = min(default_max_tokens or longest, longest)
            if max(params.max_tokens or 0, params.min_tokens) > longest:
                params = dataclasses.replace(params, max_tokens=longest)
        max_tokens = self._max_tokens(len(prompt), params, prompt_field, default_max_tokens)
        token_count = self._manifest.vocabulary.token_count
        self.check_prompt_ids(prompt, prompt_field)
        _check_ids(params.logit_bias, token_count, "logit_bias")
        _check_ids(params.stop_token_ids, token_count, "stop_token_ids")

        eos_token_ids = [] if params.ignore_eos else self._eos_token_ids
        stop_token_ids = sorted({*eos_token_ids, *map(int, params.stop_token_ids)})
        if len(stop_token_ids) + params.width > token_count and (params.use_beam_search or params.min_tokens):
            raise RequestError("stop_token_ids leaves too few tokens to go on with.", "stop_token_ids")
        sampling = {name: _given(getattr(params, name), self._defaults[name]) for name in NEUTRAL_SAMPLING}
        top_k = int(sampling["top_k"])
        return Job(
            id=next(self._ids),
            prompt=[int(token) for token in prompt],
            n=int(params.n),
            max_tokens=max_tokens,
            min_tokens=int(params.min_tokens),
            temperature=float(sampling["temperature"]),
            top_k=top_k if 0 < top_k < token_count else 0,
            top_p=float(sampling["top_p"]),
            min_p=float(sampling["min_p"]),
            repetition_penalty=float(sampling["repetition_penalty"]),
            presence_penalty=float(sampling["presence_penalty"]),
            frequency_penalty=float(sampling["frequency_penalty"]),
            logit_bias={int(token): float(bias) for token, bias in params.logit_bias.items()},
            seed=self._seeds.getrandbits(64) if params.seed is None else int(params.seed) % 2**64,
            stop_token_ids=stop_token_ids,
            logprobs=None if params.logprobs is None else int(params.logprobs),
            scores_prompt=params.echo and params.logprobs is not None,
            beam_width=int(params.width) if params.use_beam_search else 0,
            length_penalty=float(params.length_penalty),
            grammar=grammar,
            cache_salt=_salt_digest(params.cache_salt),
            images=tuple(images),
        )

    def admit_for_pooling(self, prompt: list[int], field: str, cache_salt: str | None) -> Job:
        """An input to embed or score, which has been fitted to the context already."""
        if not prompt:
            raise RequestError(f"{field} is empty: the model needs at least one token.", field)
        if len(prompt) > self._longest_sequence:
            raise RequestError(
                f"The KV cache holds {self._longest_sequence} tokens, but {field} has {len(prompt)}. Shorten it, "
                "or start with a larger --kv-cache-tokens.",
                field,
                "context_length_exceeded",
            )
        self.check_prompt_ids(prompt, field)
        return Job(next(self._ids), list(map(int, prompt)), cache_salt=_salt_digest(cache_salt))

    def check_prompt_ids(self, ids: Sequence[int], field: str) -> None:
        _check_ids(ids, self._manifest.geometry.vocab_size, field)

    def _check_width(self, params: SamplingParams) -> None:
        # All of a request's choices are decoded in the same step, so one step must have room for them.
        limits = {
            "--max-num-seqs": self._capacity.max_num_seqs,
            "--max-num-batched-tokens": self._capacity.max_num_batched_tokens,
        }
        field = "n" if params.width == params.n else "best_of"
        for name, limit in limits.items():
            if params.width > limit:
                raise RequestError(f"{field} is {params.width}, but {name} is {limit}. Ask for fewer.", field)
        if params.width > self._capacity.max_running:
            raise RequestError(
                f"{field} is {params.width}, but there is room for the recurrent state of only "
                f"{self._capacity.max_running} sequences. Ask for fewer, or start with a larger --state-slots.",
                field,
            )

    def _max_tokens(self, length: int, params: SamplingParams, field: str, default: int | None) -> int:
        """The reply's token limit. It must fit in the context, and in the KV cache for all choices at once."""
        if length == 0:
            raise RequestError(f"{field} is empty: the model needs at least one token to go on from.", field)
        capacity = self._capacity
        context_room = capacity.max_model_len - length
        blocks = blocks_per_choice(capacity, shared_prompt_blocks(length), params.width)
        pool_room = blocks * BLOCK_SIZE - length + 1  # the last token is never cached

        needed = _given(params.max_tokens, max(params.min_tokens, 1))
        # A shorter reply helps only if the prompt leaves room for one.
        reply_field = "max_tokens" if params.max_tokens is not None else "min_tokens"
        asked = f"{field} has {length} tokens and the reply needs room for {needed} more"
        if needed > context_room:
            raise RequestError(
                f"This model's maximum context length is {capacity.max_model_len} tokens, but {asked}. "
                + (f"Shorten {field}." if context_room < 1 else f"Shorten {field} or lower {reply_field}."),
                field if context_room < 1 else reply_field,
                "context_length_exceeded",
            )
        if max(needed, 1) > pool_room:
            raise RequestError(
                f"The KV cache holds {self._longest_sequence} tokens, but {asked}, with n = "
                f"{params.width}. Ask for less, or start with a larger --kv-cache-tokens.",
                field if pool_room < 1 else reply_field,
                "context_length_exceeded",
            )
        if params.min_tokens > needed:
            raise RequestError(
                f"min_tokens is {params.min_tokens}, above max_tokens ({needed}).", "min_tokens"
            )
        if params.max_tokens is not None:
            return int(params.max_tokens)
        return min(context_room, pool_room, max(default, needed) if default else context_room)


def _given(value: _Value | None, default: _Value) -> _Value:
    return default if value is None else value


def _salt_digest(cache_salt: str | None) -> bytes:
    return hashlib.sha256(ascii(cache_salt).encode()).digest()


def _check_for_grammar(params: SamplingParams) -> None:
    for name in ("use_beam_search", "ignore_eos", "min_tokens"):
        if getattr(params, name):
            raise RequestError(
                f"{name} cannot be used with structured output or constrained tool calls. Leave it out.", name
            )


def _check_ids(ids: Iterable[int], count: int, field: str) -> None:
    for token in ids:
        if not (isinstance(token, (int, Integral)) and 0 <= token < count):
            raise RequestError(f"{field} holds {token!r}, but token ids run from 0 to {count - 1}.", field)
