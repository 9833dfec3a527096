"""The engine's options, the capacity that a backend makes of them, and how any setting is declared."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, List, Mapping, Optional, Tuple

import msgspec

from .bundle.manifest import Geometry, LoraRoom
from .errors import EngineboxError

KV_CACHE_DTYPES = ("auto", "float32", "float16", "bfloat16", "int16", "fp8")
MAX_SPECULATIVE_TOKENS = 15
_DRAFT_MODEL_TOKENS = 7
MAX_IMAGES = 32
LONGEST_THAT_FITS = -1
"""As the `max_model_len` of a command."""
# A sequence that goes on from a snapshot reads one slot and writes another.
FEWEST_STATE_SLOTS = 2

_LORA_LIMITS = {"max_loras": 256, "max_lora_rank": 512}
_SERVE_AND_INSPECT = ("serve", "inspect")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_tensor_parallel_size(size: object) -> None:
    if isinstance(size, bool) or not isinstance(size, int) or size < 1:
        raise EngineboxError(f"--tensor-parallel-size must be a whole number, 1 or more, not {size!r}.")


def check_lora_limits(options: object) -> None:
    for name, most in _LORA_LIMITS.items():
        value = getattr(options, name)
        if value is not None and (type(value) is not int or not 1 <= value <= most):
            raise EngineboxError(f"{flag(name)} must be a whole number from 1 to {most}, not {value!r}.")


class _LoraModule(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: Optional[str] = None  # vLLM only shows it


def lora_module(text: str) -> tuple[str, str]:
    """The name and the path in one item of --lora-modules."""
    name, _, path = text.partition("=")
    if text.lstrip().startswith("{"):
        try:
            module = msgspec.json.decode(text, type=_LoraModule)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise EngineboxError(f"--lora-modules has {text}, which cannot be read: {error}.") from None
        name, path = module.name, module.path
    if not (name.strip() and path.strip() and name.isprintable()) or "\0" in path:
        raise EngineboxError(
            f'--lora-modules takes NAME=PATH or {{"name": NAME, "path": PATH}}, not {text!r}.'
        )
    return name.strip(), path.strip()


def lora_module_text(name: str, path: str) -> str:
    return json.dumps({"name": name, "path": path})


def setting(
    default: Any,
    description: str,
    commands: tuple[str, ...] = ("serve",),
    *,
    choices: tuple[str, ...] | None = None,
    aliases: Mapping[str, Any] | None = None,
    path: str | None = None,
    secret: bool = False,
    listed_after: str | None = None,
    per_model: bool = True,
) -> Any:
    """Declares a dataclass field that users can set.

    `cli/settings/` makes a flag, an environment variable, a YAML key and a schema entry from it, and its `Setting`
    class explains these arguments. A secret is left out of the dataclass's repr.
    """
    metadata = {
        "description": description,
        "commands": commands,
        "choices": choices,
        "aliases": aliases or {},
        "path": path,
        "secret": secret,
        "listed_after": listed_after,
        "per_model": per_model,
    }
    return field(default=default, repr=not secret, metadata=metadata)


@dataclass(frozen=True)
class EngineSettings:
    """The engine's flags, which are also keyword arguments of `LLM`. None leaves the choice to the backend."""

    max_model_len: Optional[int] = setting(
        None,
        "tokens of prompt plus reply; auto is the most that fits in memory (default: the model's limit)",
        _SERVE_AND_INSPECT,
        aliases={"auto": LONGEST_THAT_FITS},
    )
    max_num_seqs: int = setting(256, "sequences in the running batch", _SERVE_AND_INSPECT)
    max_num_batched_tokens: Optional[int] = setting(None, "tokens in a step (default: CPU 512, GPU 2048)")
    kv_cache_tokens: Optional[int] = setting(
        None, "the KV cache's size (default: from free memory)", _SERVE_AND_INSPECT
    )
    kv_cache_dtype: str = setting(
        "auto",
        "the KV cache's type",
        _SERVE_AND_INSPECT,
        choices=KV_CACHE_DTYPES,
        aliases={"fp8_e4m3": "fp8"},
    )
    state_slots: Optional[int] = setting(
        None,
        "recurrent states kept, for sequences and snapshots (default: from free memory)",
        _SERVE_AND_INSPECT,
    )
    enable_prefix_caching: bool = setting(True, "reuse the KV blocks of earlier prompts")
    gpu_memory_utilization: float = setting(0.9, "the share of GPU memory to use", _SERVE_AND_INSPECT)
    enforce_eager: bool = setting(False, "do not use CUDA graphs")
    skip_engine_check: bool = setting(False, "do not check a TensorRT engine's logits on its first load")
    lora_modules: Optional[List[str]] = setting(
        None,
        "LoRA adapters to serve, each as NAME=PATH, where PATH is a folder or a hub name",
        _SERVE_AND_INSPECT,
        path="after a name",
        listed_after="max_lora_rank",
    )
    speculative_model: Optional[str] = setting(
        None, "a small model that guesses tokens ahead: a hub name, a folder or a bundle", path="or name"
    )
    speculative_tokens: Optional[int] = setting(
        None, "guess up to this many tokens a step, by prompt lookup or that model (default: 0, or 7 with it)"
    )
    threads: Optional[int] = setting(None, "CPU threads (default: the physical cores available)")
    seed: Optional[int] = setting(None, "seeds the requests that bring no seed")
    step_timeout: float = setting(
        60,
        "seconds that a step may take before /health fails, or several ranks are stopped",
        listed_after="client_timeout",
    )


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: str
    rank: int
    """The highest of its modules'."""
    digest: str
    """Of its config and its weights."""


@dataclass(frozen=True)
class EngineOptions(EngineSettings):
    """The engine's settings, checked."""

    host_memory_share: float = 1.0
    """How much of the memory the CPU backend may plan with. It is less where a server has several models."""
    enable_lora: bool = False
    max_loras: Optional[int] = None
    max_lora_rank: Optional[int] = None
    """These three are export settings, which serving needs too."""
    adapters: Tuple[Adapter, ...] = ()
    """What `lora.adapters.with_adapters` has made of `lora_modules`. An adapter's id is its place here."""

    def __post_init__(self) -> None:
        for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens", "threads"):
            value = getattr(self, name)
            if value is not None and not 1 <= value < 2**31:
                raise EngineboxError(f"{flag(name)} must be between 1 and {2**31 - 1}, not {value}.")
        if self.state_slots is not None and self.state_slots < FEWEST_STATE_SLOTS:
            raise EngineboxError(
                f"--state-slots must be at least {FEWEST_STATE_SLOTS}, not {self.state_slots}."
            )
        if not 0 < self.gpu_memory_utilization <= 1:
            raise EngineboxError(
                f"--gpu-memory-utilization must be above 0 and at most 1, not {self.gpu_memory_utilization}."
            )
        if self.kv_cache_dtype not in KV_CACHE_DTYPES:
            raise EngineboxError(
                f"--kv-cache-dtype must be one of {', '.join(KV_CACHE_DTYPES)}, not {self.kv_cache_dtype}."
            )
        if not 0 <= self.longest_draft <= MAX_SPECULATIVE_TOKENS:
            raise EngineboxError(
                f"--speculative-tokens must be between 0 and {MAX_SPECULATIVE_TOKENS}, not {self.speculative_tokens}."
            )
        if self.seed is not None and not -(2**63) <= self.seed < 2**64:
            raise EngineboxError("--seed must fit in 64 bits.")
        if not self.step_timeout > 0:
            raise EngineboxError(f"--step-timeout must be above 0, not {self.step_timeout}.")
        check_lora_limits(self)
        names = self.adapter_names
        if names and not self.enable_lora:
            raise EngineboxError("--lora-modules needs --enable-lora. Add that.")
        if len(set(names)) < len(names):
            raise EngineboxError(f"--lora-modules has two adapters named {max(names, key=names.count)}.")

    @property
    def adapter_names(self) -> list[str]:
        return [name for name, _ in map(lora_module, self.lora_modules or ())]

    @property
    def longest_draft(self) -> int:
        if self.speculative_tokens is None:
            return _DRAFT_MODEL_TOKENS if self.speculative_model else 0
        return self.speculative_tokens

    @property
    def has_draft_model(self) -> bool:
        return bool(self.speculative_model and self.longest_draft)

    def adapters_in_a_batch(self, room: LoraRoom | None) -> int:
        return self.max_loras or (room or LoraRoom()).max_loras

    def step_timeout_message(self) -> str:
        return (
            f"A step took longer than the --step-timeout of {self.step_timeout:g} seconds, so a rank seems to "
            "hang, and all were stopped. If steps are only slow, raise it or lower --max-num-batched-tokens."
        )

    def context_length(self, geometry: Geometry) -> int:
        longest = geometry.max_positions
        if self.max_model_len is not None and self.max_model_len > longest:
            raise EngineboxError(
                f"--max-model-len is {self.max_model_len}, but the model has only {longest} positions. "
                "Lower it, or leave it out."
            )
        return self.max_model_len or longest

    def step_tokens(self, geometry: Geometry, usual: int) -> int:
        least = self.context_length(geometry) if geometry.whole_inputs else 1
        if self.max_num_batched_tokens is not None and self.max_num_batched_tokens < least:
            raise EngineboxError(
                f"--max-num-batched-tokens is {self.max_num_batched_tokens}, but this model reads an input of up "
                f"to {least} tokens in one step. Raise it, or lower --max-model-len."
            )
        return self.max_num_batched_tokens or max(usual, least)


@dataclass(frozen=True)
class Capacity:
    """The limits that a loaded backend really has, with every default filled in."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_blocks: int
    """For each group of layers. The groups draw on one pool, so what one does not need, another can have."""
    windows: Tuple[Optional[int], ...] = (None,)
    """Of each group. None keeps every token."""
    num_state_slots: int = 0
    prompt_tokens_beside_streams: int = 0
    """The most of prompts that a step reads while others wait for their next token. 0 sets no limit."""

    @property
    def blocks_of_all_groups(self) -> int:
        return self.num_blocks * len(self.windows)

    @property
    def max_running(self) -> int:
        """Sequences at once. A third of the state slots stay free for snapshots, and for forks to write to."""
        if not self.num_state_slots:
            return self.max_num_seqs
        return min(self.max_num_seqs, 2 * self.num_state_slots // 3)
