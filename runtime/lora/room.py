"""Checks the LoRA options against the room that a bundle was exported with."""

from __future__ import annotations

import json
import shlex
from typing import Sequence

from ..bundle.bundle import Bundle
from ..bundle.manifest import LoraRoom, Manifest
from ..errors import EngineboxError
from ..options import Adapter, EngineOptions, flag


def check_room(bundle: Bundle, options: EngineOptions, adapters: Sequence[Adapter] = ()) -> None:
    if not options.enable_lora:
        return
    room = bundle.manifest.lora
    limits = room or LoraRoom()
    max_loras = options.adapters_in_a_batch(room)
    max_rank = options.max_lora_rank or limits.max_rank
    highest = max(adapters, key=lambda adapter: adapter.rank, default=None)
    needed_rank = max(max_rank, highest.rank if highest else 0)
    if room is None:
        problem = "was exported without --enable-lora, so it has no room for adapters"
    elif max_loras > room.max_loras:
        problem = f"has room for only --max-loras {room.max_loras}, not {max_loras}"
    elif max_rank > room.max_rank:
        problem = f"has room for only --max-lora-rank {room.max_rank}, not {max_rank}"
    elif highest and highest.rank > room.max_rank:
        problem = (
            f"has room for only rank {room.max_rank}, and the adapter {highest.name} has rank {highest.rank}"
        )
    else:
        check_ranks(adapters, max_rank)
        return
    raise EngineboxError(f"{bundle.path} {problem}. {_export_again(bundle, max_loras, needed_rank)}")


def check_ranks(adapters: Sequence[Adapter], max_rank: int) -> None:
    for adapter in sorted(adapters, key=lambda adapter: -adapter.rank):
        if adapter.rank > max_rank:
            raise EngineboxError(
                f"The adapter {adapter.name} has rank {adapter.rank}, but --max-lora-rank is {max_rank}. "
                f"Set --max-lora-rank {adapter.rank}."
            )


def _export_again(bundle: Bundle, max_loras: int, max_rank: int) -> str:
    """The way to a bundle that is like this one, but has this much room."""
    source = bundle.manifest.source
    values = {**_export_flags(bundle.manifest), "max_loras": max_loras, "max_lora_rank": max_rank}
    words = ["enginebox", "export", source.name, "-o", f"{bundle.path}-lora", "--enable-lora"]
    for name, value in values.items():
        if value:
            words += [flag(name)] if value is True else [flag(name), str(value)]
    # Of a checkpoint that is no hub model, a bundle knows only the folder's name.
    where = "" if source.revision else f", in the folder that holds {source.name}"
    return f"Export it again{where}: {shlex.join(words)}"


def _export_flags(manifest: Manifest) -> dict[str, object]:
    quantization, ranks = manifest.quantization, manifest.tensor_parallel_size
    is_rounded_here = quantization in ("int8", "int4") or (quantization == "fp8" and manifest.target != "cpu")
    return {
        "revision": manifest.source.revision,
        "hf_overrides": manifest.source.hf_overrides and json.dumps(manifest.source.hf_overrides),
        "runner": "pooling" if manifest.pooling else "generate",
        "target": manifest.target,
        "gpu_arch": manifest.engine and manifest.engine.gpu_arch,
        "dtype": manifest.dtype,
        "quantize": is_rounded_here and quantization,
        "language_model_only": "--language-model-only" in (manifest.vision_left_out or ""),
        "tensor_parallel_size": ranks > 1 and ranks,
    }
