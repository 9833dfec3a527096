"""Every setting, once: its type, default, help, and the commands that take it."""

from __future__ import annotations

import dataclasses
import typing
from typing import Any, List, Optional

from ...export.options import DTYPES, QUANTIZATIONS, TARGETS
from ...runtime.options import KV_CACHE_DTYPES, EngineOptions
from ...server.options import ServerOptions

_SOURCE = ("export", "serve", "inspect")
_SIZING = ("serve", "inspect")
_SERVE = ("serve",)


def _setting(
    default: Any,
    commands: tuple[str, ...],
    description: str,
    choices: tuple[str, ...] | None = None,
    path: str | None = None,
    secret: bool = False,
) -> Any:
    metadata = {"commands": commands, "description": description, "choices": choices, "path": path}
    return dataclasses.field(default=default, repr=not secret, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Settings:
    model: Optional[str] = _setting(
        None, _SOURCE, "a hub name, a checkpoint folder or a bundle", path="or name"
    )
    output: Optional[str] = _setting(None, ("export",), "the new folder to put the bundle in", path="always")
    revision: Optional[str] = _setting(None, _SOURCE, "a branch, tag or commit on the hub")
    tokenizer: Optional[str] = _setting(
        None, ("export", "serve"), "take the tokenizer from this hub name or folder", path="or name"
    )
    download_dir: Optional[str] = _setting(
        None, _SOURCE, "where to keep downloads (default: the hub's cache)", path="always"
    )
    target: Optional[str] = _setting(
        None, _SOURCE, "default: TensorRT where there is a GPU, else cpu", TARGETS
    )
    gpu_arch: Optional[str] = _setting(None, _SOURCE, "such as sm89 (default: the GPU at hand)")
    dtype: str = _setting("auto", _SOURCE, "the weights' type; auto keeps the checkpoint's", DTYPES)
    quantize: Optional[str] = _setting(None, _SOURCE, "round a plain checkpoint's weights", QUANTIZATIONS)
    language_model_only: bool = _setting(False, _SOURCE, "leave out the vision tower")
    verify: bool = _setting(
        False, ("export",), "run the bundle beside transformers, and fail if they disagree"
    )

    host: str = _setting("127.0.0.1", _SERVE, "the address to listen on")
    port: int = _setting(8000, _SERVE, "the port to listen on")
    served_model_name: Optional[List[str]] = _setting(
        None, _SERVE, "the names that clients use (default: MODEL)"
    )
    chat_template: Optional[str] = _setting(
        None, _SERVE, "a Jinja file, or its text, to replace the model's template", path="or template"
    )
    allow_control_tokens: bool = _setting(
        False, _SERVE, "let control tokens typed in a message become real ones"
    )
    disable_log_requests: bool = _setting(False, _SERVE, "do not log a line for each request")

    api_key: Optional[str] = _setting(None, _SERVE, "the bearer token that clients must send", secret=True)
    ssl_certfile: Optional[str] = _setting(
        None, _SERVE, "serve HTTPS with this PEM certificate chain", path="always"
    )
    ssl_keyfile: Optional[str] = _setting(
        None, _SERVE, "its private key, if that is in another file", path="always"
    )
    allowed_media_domains: Optional[List[str]] = _setting(
        None, _SERVE, "hosts that images may be fetched from, as HOST or HOST:PORT"
    )
    allowed_origins: Optional[List[str]] = _setting(
        None, _SERVE, "web origins whose pages may call the API, or *"
    )
    max_queued_requests: int = _setting(
        ServerOptions.max_queued_requests, _SERVE, "requests that may wait for the batch; more get a 429"
    )
    client_timeout: float = _setting(
        ServerOptions.client_timeout, _SERVE, "seconds that a client may stall in sending or reading"
    )
    step_timeout: float = _setting(
        ServerOptions.step_timeout, _SERVE, "seconds that a step may take before /health fails"
    )
    drain_timeout: float = _setting(
        ServerOptions.drain_timeout, _SERVE, "seconds that requests get to finish after SIGTERM"
    )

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
    skip_engine_check: bool = _setting(
        False, _SERVE, "do not check a TensorRT engine's logits on its first load"
    )
    tensor_parallel_size: int = _setting(1, _SERVE, "GPUs to spread the model over; only 1 is supported")
    speculative_tokens: int = _setting(
        0, _SERVE, "guess up to this many tokens a step by prompt lookup; 0 is off"
    )
    threads: Optional[int] = _setting(None, _SERVE, "CPU threads (default: the physical cores available)")
    seed: Optional[int] = _setting(None, _SERVE, "seeds the requests that bring no seed")

    def engine_options(self) -> EngineOptions:
        return EngineOptions(
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(EngineOptions)}
        )


@dataclasses.dataclass(frozen=True)
class Setting:
    """One field of `Settings`, as flags, variables, files and the schema see it."""

    name: str
    kind: type
    default: Any
    commands: tuple[str, ...]
    description: str
    choices: tuple[str, ...] | None
    path: str | None
    """Whether the value is a path: "always", "or name" (on the hub) or "or template"."""


def _kind(annotation: Any) -> type:
    if typing.get_origin(annotation) is typing.Union:
        annotation = typing.get_args(annotation)[0]
    return typing.get_origin(annotation) or annotation


_ANNOTATIONS = typing.get_type_hints(Settings)
SETTINGS = {
    field.name: Setting(field.name, _kind(_ANNOTATIONS[field.name]), field.default, **field.metadata)
    for field in dataclasses.fields(Settings)
}
