"""A checkpoint's config as plain JSON, in transformers' form. Reading it does not import transformers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...runtime.errors import EngineboxError
from . import mistral_params
from .files import read_json


def is_mistral_layout(file: Path) -> bool:
    return file.name == "params.json"


def read_stored_config(file: Path) -> dict[str, Any]:
    try:
        return mistral_params.read_params(file) if is_mistral_layout(file) else read_json(file)
    except (AttributeError, TypeError, ValueError) as error:
        raise EngineboxError(f"{file} has a value of the wrong type ({error}). Mend it.") from None
