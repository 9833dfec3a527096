"""A checkpoint as transformers runs it, for `--verify`."""

from __future__ import annotations

import copy
import functools
from typing import Any

import numpy as np
import torch
import transformers

from ...runtime.errors import EngineboxError
from ...runtime.util.tensor_names import plain_name
from ..checkpoint import mistral_params
from ..checkpoint.config import ModelConfig
from ..checkpoint.files import Checkpoint
from ..model.matrix import Activations, Matrix
from ..quantization.awq import SCALED_ACTIVATIONS
from ..quantization.packed import PackedReader
from ..quantization.rounding import Quantizer
from ..tensors import Array, Tensors
from .plain_state import plain_state, transformers_path
from .reference_products import rounded_activations
from .reference_routing import RoutingProbe


class ReferenceModel:
    def __init__(
        self, checkpoint: Checkpoint, config: ModelConfig, tensors: Tensors, packed: PackedReader | None
    ) -> None:
        self._names = config.names
        self._layer_embeddings = config.spec.layer_embeddings
        settings = copy.deepcopy(config.transformers_config)
        options = {
            "config": settings,
            "dtype": torch.float32,
            "attn_implementation": "eager",
            "experts_implementation": "eager",
        }
        has_vision = settings.get_text_config() is not settings
        auto = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
        if config.pooling:
            auto = transformers.AutoModel
        model_class = auto._model_mapping[type(settings)]
        transformers.logging.disable_progress_bar()
        try:
            # transformers cannot read Mistral's layout. For packed weights it needs each format's own library,
            # and some of those need a GPU.
            if packed or config.names is mistral_params.NAMES:
                state = plain_state(config, tensors, packed)
                self._model = model_class.from_pretrained(None, state_dict=state, **options)
            else:
                self._model = model_class.from_pretrained(checkpoint.folder, **options)
        except (OSError, RuntimeError, ValueError) as error:
            raise EngineboxError(
                f"transformers cannot load {checkpoint.name}: {error} Export without --verify."
            ) from None
        if packed:
            self._quantise_activations(packed.activations)
            self._scale_activations(tensors)
        self.is_unpacked_by_us = packed is not None
        self.routing = RoutingProbe()

    def logits(self, token_ids: list[int]) -> Array:
        """Or, for a model that embeds or scores, the tokens' final states."""
        with torch.no_grad():
            output = self._model.eval()(input_ids=torch.tensor([token_ids]), use_cache=False)
        return output[0][0].float().numpy()

    def embeddings(self, token_ids: list[int]) -> Array:
        return self._model.get_input_embeddings().weight.data[token_ids].float().numpy()

    def quantize(self, quantizer: Quantizer) -> None:
        """Round the weights as export did."""
        tables = {
            id(module.weight): module
            for module in (self._model.get_input_embeddings(), self._model.get_output_embeddings())
            if module is not None
        }
        for module in tables.values():
            module.weight.data = _rounded(module.weight.data, quantizer.table)
        if self._layer_embeddings:
            table = getattr(self._model.get_decoder(), self._names.layer_embeddings.table).weight.data
            for columns in table.split(self._layer_embeddings.size, dim=1):
                columns.copy_(_rounded(columns, quantizer.table))
        for module in self._layers():
            weight = module.weight.data.T if self._names.transposed else module.weight.data
            weight.copy_(_rounded(weight, quantizer.layer))
        for experts in self._experts():
            for fused in (experts.gate_up_proj.data, experts.down_proj.data):
                for weight in fused.mT if self._names.experts.transposed else fused:
                    weight.copy_(_rounded(weight, quantizer.layer))

    def round_inputs(self, group_size: int) -> None:
        """Each layer rounds its inputs to 8 bits, with a scale for each group."""

        def rounded(_: Any, arguments: tuple[Any, ...]) -> Any:
            inputs, *routing = arguments
            if inputs.shape[-1] % group_size:
                return arguments
            groups = inputs.float().unflatten(-1, (-1, group_size))
            scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-15) / 127
            return ((groups / scales).round() * scales).flatten(-2).to(inputs.dtype), *routing

        for module in self._layers() + self._experts():
            module.register_forward_pre_hook(rounded)

    def set_dtype(self, dtype: str) -> None:
        for parameter in self._model.parameters():  # not the buffers: rotary frequencies stay float32
            parameter.data = parameter.data.to(getattr(torch, dtype))

    def _quantise_activations(self, layers: dict[str, tuple[str, Activations]]) -> None:
        """In just those layers where the bundle does."""
        layers = {self._path(name): scheme for name, scheme in layers.items()}
        for name, module in self._model.named_modules():
            if scheme := layers.get(plain_name(name)):
                module.register_forward_pre_hook(functools.partial(_with_rounded_inputs, *scheme))

    def _scale_activations(self, tensors: Tensors) -> None:
        """As AWQ's ScaledActivation does."""
        for name, module in self._model.named_modules():
            scales = f"{plain_name(name)}.scales"
            if name.rpartition(".")[2] in SCALED_ACTIVATIONS and scales in tensors:
                divisors = torch.from_numpy(tensors.read(scales).astype(np.float32))
                module.register_forward_hook(functools.partial(_divided, divisors))

    def _path(self, name: str) -> str:
        """transformers' name for a module of the checkpoint."""
        return transformers_path(name) if self._names is mistral_params.NAMES else name

    def _layers(self) -> list[Any]:
        """The linear layers inside the decoder's blocks that --quantize rounds."""
        unrounded = tuple(map(self._path, self._names.unrounded))
        return [
            module
            for name, module in self._model.named_modules()
            if any(part.isdigit() for part in name.split("."))
            and getattr(getattr(module, "weight", None), "ndim", 0) == 2
            and not name.endswith(unrounded)
        ]

    def _experts(self) -> list[Any]:
        """transformers fuses a layer's experts as it loads them, however they were stored."""
        return [module for name, module in self._model.named_modules() if name.endswith(".experts")]


def _with_rounded_inputs(code: str, activations: Activations, module: Any, arguments: tuple[Any, ...]) -> Any:
    (inputs,) = arguments
    if not inputs.is_floating_point():  # an embedding's ids
        return inputs
    return torch.from_numpy(rounded_activations(inputs.float().numpy(), code, activations)).to(inputs.dtype)


def _divided(divisors: Any, module: Any, arguments: tuple[Any, ...], output: Any) -> Any:
    return output / divisors.to(output.dtype)


def _rounded(weight: Any, quantize: Any) -> Any:
    return torch.from_numpy(quantize(Matrix("weight", weight.numpy())).widened("float32").values)
