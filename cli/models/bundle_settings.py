"""Settings whose MODEL is a bundle, and not a checkpoint."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Sequence

from ...runtime.bundle.bundle import Bundle, is_bundle
from ...runtime.bundle.manifest import Task
from ...runtime.errors import EngineboxError
from ...runtime.lora.room import check_room
from ...runtime.options import Adapter, flag
from ..settings.fields import Settings

# As in vLLM, a model that embeds can also score.
_TASKS_FOR = {
    "generate": ("generate",),
    "pooling": ("embed", "score"),
    "embed": ("embed",),
    "score": ("embed", "score"),
}


def named_bundle(settings: Settings) -> Path | None:
    folder = Path(os.path.expanduser(settings.model or ""))
    return folder if settings.model and is_bundle(folder) else None


def check_task(settings: Settings, task: Task) -> None:
    for name in ("runner", "task"):
        asked = getattr(settings, name)
        if asked != "auto" and task not in _TASKS_FOR[asked]:
            raise EngineboxError(
                f"The {name} {asked} was asked for, but the task of {settings.model} is {task}. Only a decoder's "
                "checkpoint can be made to generate or embed. Drop --runner, --task and --convert, or use one."
            )


def refuse_export_settings(settings: Settings, bundle: Bundle, adapters: Sequence[Adapter] = ()) -> None:
    """A bundle has these baked in, so other values could only be ignored."""
    manifest = bundle.manifest
    check_task(settings, manifest.task)
    bundle.check_tensor_parallel_size(settings.tensor_parallel_size)
    check_room(bundle, settings.engine_options(), adapters)
    accepted = {
        "dtype": ("auto", manifest.dtype),
        "revision": (None, manifest.source.revision),
        "quantize": (None, manifest.quantization),
        "quantization": (None, manifest.quantization),
        "hf_overrides": (None, manifest.source.hf_overrides or {}),
        "tokenizer": (None,),
        "verify": (False,),
        "language_model_only": (False,) if manifest.vision else (False, True),
        "target": (None, "cpu") if manifest.target == "cpu" else (None, "tensorrt", "tensorrt-rtx"),
    }
    if not named_bundle(settings):
        del accepted["revision"]  # which is then that of the bundle's own repository
    if manifest.target == "cpu":
        accepted["gpu_arch"] = (None,)
    for name, values in accepted.items():
        if getattr(settings, name) not in values:
            raise EngineboxError(
                f"{flag(name)} {getattr(settings, name)} cannot be applied to {bundle.path}, a {manifest.dtype} "
                f"bundle for {manifest.target}. Drop it, or use it with the checkpoint {manifest.source.name}."
            )
