"""Families that are published inside a multimodal model, whose `text_config` describes the decoder.

The decoder's tensors need no names of their own: `Tensors` drops `model.language_model.` and its older forms.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ....runtime.errors import EngineboxError
from .common import Model

Family = Callable[[Any], Model]


def wrapped(decoders: Mapping[str, Family], *towers: str) -> Family:
    """`decoders` has a family for each `model_type` that `text_config` may have.

    `towers` are the modules beside the decoder, which text never passes through.
    """

    def family(config: Any) -> Model:
        text = config.text_config
        if text.model_type not in decoders:
            raise EngineboxError(
                f"text_config has model_type {text.model_type!r}, which is not supported inside a "
                f"{config.model_type}. Supported: {', '.join(decoders)}."
            )
        spec, names = decoders[text.model_type](text)
        spec = replace(spec, tied_head=bool(config.tie_word_embeddings))
        return spec, replace(names, vision=rf"({'|'.join(towers)})\..*")

    return family
