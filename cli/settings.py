"""Every setting, once: its type, default, help, and the commands that take it."""

from __future__ import annotations

import dataclasses
from typing import Any, List, Optional

from ..export.options import DTYPES, QUANTIZATIONS, TARGETS
from ..runtime.options import KV_CACHE_DTYPES, EngineOptions

_SOURCE = ("export", "serve", "inspect")
_SIZING = ("serve", "inspect")
_SERVE = ("serve",)


def _setting(
    default: Any, commands: tuple[str, ...], description: str, choices: tuple[str, ...] | None = None
) -> Any:
    return dataclasses.field(
        default=default, metadata={"commands": commands, "help": description, "choices": choices}
    )


@dataclasses.dataclass(frozen=True)
class Settings:
    model: Optional[str] = _setting(None, _SOURCE, "a hub name, a checkpoint folder or a bundle")
    output: Optional[str] = _setting(None, ("export",), "the new folder to put the bundle in")
    revision: Optional[str] = _setting(None, _SOURCE, "a branch, tag or commit on the hub")
    tokenizer: Optional[str] = _setting(
        None, ("export", "serve"), "take the tokenizer from this hub name or folder"
    )
    download_dir: Optional[str] = _setting(
        None, _SOURCE, "where to keep downloads (default: the hub's cache)"
    )
    target: Optional[str] = _setting(
        None, _SOURCE, "default: TensorRT where there is a GPU, else cpu", TARGETS
    )
    gpu_arch: Optional[str] = _setting(None, ("export", "serve"), "such as sm89 (default: the GPU at hand)")
    dtype: str = _setting("auto", _SOURCE, "the weights' type; auto keeps the checkpoint's", DTYPES)
    quantize: Optional[str] = _setting(None, _SOURCE, "round a plain checkpoint's weights", QUANTIZATIONS)
    verify: bool = _setting(
        False, ("export",), "run the bundle beside transformers, and fail if they disagree"
    )

    host: str = _setting("127.0.0.1", _SERVE, "the address to listen on")
    port: int = _setting(8000, _SERVE, "the port to listen on")
    served_model_name: Optional[List[str]] = _setting(
        None, _SERVE, "the names that clients use (default: MODEL)"
    )
    chat_template: Optional[str] = _setting(
        None, _SERVE, "a Jinja file, or its text, to replace the model's template"
    )
    disable_log_requests: bool = _setting(False, _SERVE, "do not log a line for each request")

    max_model_len: Optional[int] = _setting(
        None, _SIZING, "tokens of prompt plus reply (default: the model's limit)"
    )
    max_num_seqs: int = _setting(EngineOptions.max_num_seqs, _SIZING, "sequences in the running batch")
    max_num_batched_tokens: Optional[int] = _setting(
        None, _SERVE, "tokens in a step (default: CPU 512, GPU 2048)"
    )
    kv_cache_tokens: Optional[int] = _setting(
        None, _SIZING, "the KV cache's size (default: from free memory)"
    )
    kv_cache_dtype: str = _setting("auto", _SIZING, "the KV cache's type", KV_CACHE_DTYPES)
    enable_prefix_caching: bool = _setting(True, _SERVE, "reuse the KV blocks of earlier prompts")
    gpu_memory_utilization: float = _setting(
        EngineOptions.gpu_memory_utilization, _SIZING, "the share of GPU memory to use"
    )
    enforce_eager: bool = _setting(False, _SERVE, "do not use CUDA graphs")
    tensor_parallel_size: int = _setting(1, _SERVE, "GPUs to spread the model over; only 1 is supported")
    threads: Optional[int] = _setting(None, _SERVE, "CPU threads (default: the physical cores available)")
    seed: Optional[int] = _setting(None, _SERVE, "seeds the requests that bring no seed")

    def engine_options(self) -> EngineOptions:
        return EngineOptions(
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(EngineOptions)}
        )
