"""How an engine is sized: what the user asks for, and what it comes to on a backend."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

from .bundle.manifest import Geometry
from .errors import EngineboxError

KV_CACHE_DTYPES = ("auto", "float32", "float16", "bfloat16", "int16", "fp8")
MAX_SPECULATIVE_TOKENS = 15


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class EngineOptions:
    """None leaves the choice to the backend."""

    max_model_len: Optional[int] = None
    max_num_seqs: int = 256
    max_num_batched_tokens: Optional[int] = None
    kv_cache_tokens: Optional[int] = None
    kv_cache_dtype: str = "auto"
    enable_prefix_caching: bool = True
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    threads: Optional[int] = None
    seed: Optional[int] = None
    speculative_tokens: int = 0
    skip_engine_check: bool = False

    def __post_init__(self) -> None:
        for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens", "threads"):
            value = getattr(self, name)
            if value is not None and not 1 <= value < 2**31:
                raise EngineboxError(f"{flag(name)} must be between 1 and {2**31 - 1}, not {value}.")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise EngineboxError(
                f"--gpu-memory-utilization must be above 0 and at most 1, not {self.gpu_memory_utilization}."
            )
        if self.kv_cache_dtype not in KV_CACHE_DTYPES:
            raise EngineboxError(
                f"--kv-cache-dtype must be one of {', '.join(KV_CACHE_DTYPES)}, not {self.kv_cache_dtype}."
            )
        if not 0 <= self.speculative_tokens <= MAX_SPECULATIVE_TOKENS:
            raise EngineboxError(
                f"--speculative-tokens must be between 0 and {MAX_SPECULATIVE_TOKENS}, not {self.speculative_tokens}."
            )
        if self.seed is not None and not -(2**63) <= self.seed < 2**64:
            raise EngineboxError("--seed must fit in 64 bits.")

    def context_length(self, geometry: Geometry) -> int:
        longest = geometry.max_positions
        if self.max_model_len is not None and self.max_model_len > longest:
            raise EngineboxError(
                f"--max-model-len is {self.max_model_len}, but the model has only {longest} positions. "
                "Lower it, or leave it out."
            )
        return self.max_model_len or longest


@dataclass(frozen=True)
class Capacity:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_blocks: int
