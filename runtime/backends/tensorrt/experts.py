"""Puts a bundle's experts on the device. They are no part of its engine."""

from __future__ import annotations

from ....trt_plugins.cubins import Cubins
from ....trt_plugins.driver import Device
from ....trt_plugins.expert_loading import upload_experts
from ....trt_plugins.expert_weights import read_index
from ....trt_plugins.experts import Experts
from ...bundle.bundle import EXPERTS, KERNELS, Bundle
from ...util.progress import progress_bar


def load_experts(device: Device, bundle: Bundle, max_step_tokens: int) -> Experts:
    file = bundle.file(EXPERTS)
    layers = read_index(file)
    with progress_bar("Loading the experts", sum(layer.size for layer in layers), unit="B") as bar:
        addresses = upload_experts(device, file, layers, bar.update)
    return Experts(device, Cubins(device, bundle.path / KERNELS), layers, addresses, max_step_tokens)
