"""Settings whose MODEL is a bundle, and not a checkpoint."""

from __future__ import annotations

import os
from pathlib import Path

from ...runtime.bundle.bundle import Bundle, is_bundle
from ...runtime.errors import EngineboxError
from ...runtime.options import flag
from ..settings.fields import Settings


def named_bundle(settings: Settings) -> Path | None:
    folder = Path(os.path.expanduser(settings.model or ""))
    return folder if settings.model and is_bundle(folder) else None


def refuse_export_settings(settings: Settings, bundle: Bundle) -> None:
    """A bundle has these baked in, so other values could only be ignored."""
    manifest = bundle.manifest
    bundle.check_tensor_parallel_size(settings.tensor_parallel_size)
    accepted = {
        "dtype": ("auto", manifest.dtype),
        "revision": (None, manifest.source.revision),
        "quantize": (None, manifest.quantization),
        "tokenizer": (None,),
        "verify": (False,),
        "language_model_only": (False,) if manifest.vision else (False, True),
        "target": (None, "cpu") if manifest.target == "cpu" else (None, "tensorrt", "tensorrt-rtx"),
    }
    if manifest.target == "cpu":
        accepted["gpu_arch"] = (None,)
    for name, values in accepted.items():
        if getattr(settings, name) not in values:
            raise EngineboxError(
                f"{flag(name)} {getattr(settings, name)} cannot be applied to {bundle.path}, a {manifest.dtype} "
                f"bundle for {manifest.target}. Drop it, or use it with the checkpoint {manifest.source.name}."
            )
