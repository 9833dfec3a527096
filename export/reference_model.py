"""A checkpoint as transformers runs it, for `--verify`."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
import transformers

from ..runtime.errors import EngineboxError
from .checkpoint import Checkpoint
from .config import ModelConfig
from .matrix import Matrix
from .packed import PackedReader
from .quantize import Quantizer
from .tensors import Array, Tensors

# Pieces of a quantised layer, other than its bias.
_PACKED_SUFFIXES = ("weight", "qweight", "weight_packed")


class ReferenceModel:
    def __init__(
        self, checkpoint: Checkpoint, config: ModelConfig, tensors: Tensors, packed: PackedReader | None
    ) -> None:
        self._names = config.names
        settings = copy.deepcopy(config.transformers_config)
        options = {"config": settings, "dtype": torch.float32, "attn_implementation": "eager"}
        has_vision = settings.get_text_config() is not settings
        auto = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
        model_class = auto._model_mapping[type(settings)]
        transformers.logging.disable_progress_bar()
        try:
            if packed:
                # transformers needs each format's own library for this, and some of those need a GPU.
                for each in (settings, settings.get_text_config()):
                    vars(each).pop("quantization_config", None)
                self._model = model_class.from_pretrained(
                    None, state_dict=self._unpacked(tensors, packed), **options
                )
            else:
                self._model = model_class.from_pretrained(checkpoint.folder, **options)
        except (OSError, RuntimeError, ValueError) as error:
            raise EngineboxError(
                f"transformers cannot load {checkpoint.name}: {error} Export without --verify."
            ) from None

    def logits(self, token_ids: list[int]) -> Array:
        with torch.no_grad():
            return (
                self._model.eval()(input_ids=torch.tensor([token_ids]), use_cache=False)
                .logits[0]
                .float()
                .numpy()
            )

    def quantize(self, quantizer: Quantizer) -> None:
        """Round the weights as export did."""
        tables = {
            id(module.weight): module
            for module in (self._model.get_input_embeddings(), self._model.get_output_embeddings())
        }
        for module in tables.values():
            module.weight.data = _rounded(module.weight.data, quantizer.table)
        for name, module in self._model.named_modules():
            if (
                any(part.isdigit() for part in name.split("."))
                and getattr(getattr(module, "weight", None), "ndim", 0) == 2
            ):
                weight = module.weight.data.T if self._names.transposed else module.weight.data
                weight.copy_(_rounded(weight, quantizer.layer))

    def set_dtype(self, dtype: str) -> None:
        for parameter in self._model.parameters():  # not the buffers: rotary frequencies stay float32
            parameter.data = parameter.data.to(getattr(torch, dtype))

    def _unpacked(self, tensors: Tensors, packed: PackedReader) -> dict[str, Any]:
        state = {}
        for name, stored_name in tensors.stored_names().items():
            module, _, suffix = name.rpartition(".")
            if module in packed.shapes and suffix in _PACKED_SUFFIXES:
                values = packed.read(module, *packed.shapes[module]).widened("float32").values
                is_transposed = self._names.transposed and module not in self._names.lm_head
                state[stored_name.removesuffix(suffix) + "weight"] = torch.from_numpy(
                    values.T if is_transposed else values
                )
            elif module not in packed.shapes or suffix == "bias":
                state[stored_name] = torch.from_numpy(tensors.read(name).astype(np.float32))
        return state


def _rounded(weight: Any, quantize: Any) -> Any:
    return torch.from_numpy(quantize(Matrix("weight", weight.numpy())).widened("float32").values)
