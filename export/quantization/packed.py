"""Reads a quantised checkpoint's layers as matrices, whichever format stores them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...runtime.errors import EngineboxError
from ...trt_plugins.interface import supports_fp4, supports_fp8
from ..model.matrix import ALIGNED_INPUTS, Activations, Matrix, Scaling
from ..tensors import Array, Tensors
from .awq import SCALED_ACTIVATIONS
from .fused_experts import FusedExpert, fused_name
from .packed_format import PackedFormat
from .stored_layer import StoredLayer, misshapen

# For tensor cores, other outputs are padded at every step.
_ALIGNED_OUTPUTS = 16
# One scale for an FP8 layer's inputs: its usual name, then Mistral's in transformers' layout and in its own.
_INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")
_GROUP_INDICES = ("g_idx", "weight_g_idx")
_LARGEST_CODE = {"int4": 8, "int8": 128, "fp4": 6, "fp8": 448}
# Real weights are below 10 or so. FP8 scales that are taken upside down make them 20,000 and more.
_ABSURD_WEIGHT = 1000


class PackedReader:
    """Which layers are quantised, and to how many bits, shows in their tensors."""

    def __init__(self, tensors: Tensors, packed_format: PackedFormat) -> None:
        self._tensors = tensors
        self.format = packed_format
        self.shapes: dict[str, tuple[int, int]] = {}
        """The layers read so far."""
        self.activations: dict[str, tuple[str, Activations]] = {}
        """Those of them that quantise their inputs, with the code."""
        self.fused: dict[str, tuple[int, int, int, bool]] = {}
        """The fused tensors read so far, with their experts, outputs and inputs, and whether they are transposed."""
        self.gpu_arch: str | None = None
        """Layers are read with their activations' scheme only if this GPU can compute in it."""

    def holds(self, name: str) -> bool:
        """Whether `name` is quantised: a layer, or a fused tensor of experts, without any ".weight"."""
        return any(fused_name(self._tensors, name, suffix) in self._tensors for suffix in self.format.marks)

    def read(self, name: str, outputs: int, inputs: int, wide_inputs: bool = False) -> Matrix:
        """With `wide_inputs`, as for an expert, the layer never quantises its activations."""
        self.shapes[name] = outputs, inputs
        sizes = self.format.block_heights, self.format.group_sizes
        matrix = self._matrix(name, StoredLayer(self._tensors, name, outputs, inputs, *sizes))
        scaling = matrix.scaling
        assert scaling and matrix.code
        if not wide_inputs and (activations := self._activations(matrix, scaling)):
            self.activations[name] = matrix.code, activations
            return replace(matrix, scaling=replace(scaling, activations=activations))
        return matrix

    def read_expert(
        self, name: str, expert: int, experts: int, outputs: int, inputs: int, transposed: bool = False
    ) -> Matrix:
        """One expert of a fused tensor, which is `transposed` if the model has it as [experts, inputs, outputs]."""
        self.fused[name] = experts, outputs, inputs, transposed
        # Without blocks, transformers keeps one scale for the gate's half of the rows, and one for the other.
        sizes = self.format.block_heights or frozenset([outputs // 2]), self.format.group_sizes
        layer = FusedExpert(self._tensors, name, outputs, inputs, *sizes, expert, experts, transposed)
        return self._matrix(f"{name}.{expert}", layer)

    def input_order(self, name: str, inputs: int) -> Array | None:
        """The inputs of a layer, group by group, if it says which group each is in."""
        for suffix in _GROUP_INDICES:
            if f"{name}.{suffix}" in self._tensors:
                return np.argsort(self._tensors.read(f"{name}.{suffix}", (inputs,)), kind="stable")
        return None

    def activation_divisors(self, mlp: str, size: int) -> Array | None:
        """What AWQ divides the hidden values of the module `mlp` by, if anything."""
        for activation in SCALED_ACTIVATIONS:
            if (name := f"{mlp}.{activation}.scales") in self._tensors:
                return self._tensors.read_floats(name, (size,))
        return None

    def _matrix(self, name: str, layer: StoredLayer) -> Matrix:
        values, scaling = self.format.read(layer)
        if scaling.zeros is not None and not scaling.zeros.any():
            scaling = replace(scaling, zeros=None)
        for suffix in filter(layer.has, _GROUP_INDICES):
            values, scaling = _in_group_order(layer, suffix, values, scaling)
        matrix = Matrix(name, values, None, scaling)
        _check_scales(matrix, scaling)
        return matrix

    def _activations(self, matrix: Matrix, scaling: Scaling) -> Activations | None:
        arch, schemes = self.gpu_arch, self.format.schemes_of(matrix.name)
        if arch is None or matrix.code not in ALIGNED_INPUTS:
            return None
        if matrix.inputs % ALIGNED_INPUTS[matrix.code] or matrix.outputs % _ALIGNED_OUTPUTS:
            return None
        if "nvfp4" in schemes and supports_fp4(arch) and matrix.is_nvfp4:
            # compressed-tensors stores a divisor, and ModelOpt a multiplier.
            divisor = self._input_scale(f"{matrix.name}.input_global_scale")
            scale = 1 / divisor if divisor else self._input_scale(f"{matrix.name}.input_scale")
            return Activations(scale) if scale else None
        if matrix.code == "fp8" and supports_fp8(arch) and scaling.group_size == matrix.inputs:
            for suffix in _INPUT_SCALES if "fp8-static" in schemes else ():
                if scale := self._input_scale(f"{matrix.name}.{suffix}"):
                    return Activations(scale)
            if "fp8-dynamic" in schemes:
                return Activations(None)
        return None

    def _input_scale(self, name: str) -> float | None:
        if name not in self._tensors:
            return None
        stored = self._tensors.read(name)
        if stored.size != 1:
            raise misshapen(name, stored)
        scale: float = stored.astype(np.float32).item()
        if not 0 < scale < np.inf:
            raise EngineboxError(
                f"{name} is {scale}, so the checkpoint's activations were not calibrated. Use another "
                "checkpoint, or remove that tensor to keep the layer's activations in 16 bits."
            )
        return scale


def _in_group_order(
    layer: StoredLayer, suffix: str, values: Array, scaling: Scaling
) -> tuple[Array, Scaling]:
    """Act-order scatters each group over the inputs. Sorting the columns brings it together again."""
    group_of = layer.read(suffix, (layer.inputs,))
    in_order = np.arange(len(group_of)) // scaling.group_size
    if np.array_equal(group_of, in_order) or (group_of == -1).all():
        return values, scaling
    order = np.argsort(group_of, kind="stable").astype(np.int32)
    if not np.array_equal(group_of[order], in_order):
        raise EngineboxError(
            f"{layer.tensor_name(suffix)} does not put {scaling.group_size} inputs in each group. Use another "
            "checkpoint."
        )
    return np.take(values, order, axis=1), replace(scaling, input_order=order)


def _check_scales(matrix: Matrix, scaling: Scaling) -> None:
    if not np.isfinite(scaling.scales).all() or not np.isfinite(scaling.global_scale):
        raise EngineboxError(
            f"{matrix.name} has scales that are NaN or infinite, so its quantisation failed. Use another checkpoint."
        )
    usual_scale = np.median(np.abs(scaling.scales[:, 0])) * scaling.global_scale
    largest = usual_scale * _LARGEST_CODE[str(matrix.code)]
    if largest > _ABSURD_WEIGHT:
        raise EngineboxError(
            f"The scales of {matrix.name} give weights of up to {largest:.3g}, so they do not mean what the "
            "quantization_config says. Restore the config that the checkpoint was published with, or use another "
            "checkpoint."
        )
