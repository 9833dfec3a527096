"""Runs the vision engine on a stream and a thread of its own, so that steps go on meanwhile."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ....trt_plugins.driver import Device
from ...bundle.bundle import VISION_PLAN, Bundle
from ...bundle.manifest import Vision
from ..image_queue import ImageQueue
from ..step import IMAGE_ROWS_NAME, vision_input_shapes
from .errors import translated
from .plan import LoadedPlan
from .staging import Mirror

if TYPE_CHECKING:
    from concurrent.futures import Future

    from numpy.typing import NDArray


class VisionEngine:
    """Its buffers are made for the largest image, before the KV pool takes the memory that is left."""

    def __init__(self, trt: Any, decoders_device: Device, bundle: Bundle, vision: Vision) -> None:
        self._device = device = Device(decoders_device.ordinal)
        decoders_device.on_close(device.close)
        self._vision = vision
        largest = vision_input_shapes(vision, vision.max_rows)
        self._inputs = {
            name: Mirror(device, rows * width, np.float32) for name, (rows, width) in largest.items()
        }
        self._output = Mirror(device, vision.max_rows * vision.hidden_size, np.float32)

        buffers = {**self._inputs, IMAGE_ROWS_NAME: self._output}
        plan = LoadedPlan(
            trt, device, bundle, {name: each.address for name, each in buffers.items()}, VISION_PLAN
        )
        self._plan, self._context = plan, plan.add_context(0)
        self._run(
            {name: np.zeros(shape, np.float32) for name, shape in vision_input_shapes(vision, 1).items()}
        )
        plan.save_jit_cache()
        self._queue = ImageQueue()
        decoders_device.on_close(self._queue.close)

    def encode(self, inputs: dict[str, NDArray[np.float32]]) -> Future[NDArray[np.float32]]:
        return self._queue.submit(self._run_on_this_thread, inputs)

    def _run_on_this_thread(self, inputs: dict[str, NDArray[np.float32]]) -> NDArray[np.float32]:
        with translated(self._device):
            self._device.make_current()
            return self._run(inputs)

    def _run(self, inputs: dict[str, NDArray[np.float32]]) -> NDArray[np.float32]:
        for name, values in inputs.items():
            self._inputs[name].send(values.ravel())
        self._plan.set_shapes(self._context, {name: values.shape for name, values in inputs.items()})
        self._plan.enqueue(self._context, attention=None)
        rows = len(inputs["patches"]) // self._vision.merge_size**2
        self._output.download(rows * self._vision.hidden_size)
        self._device.synchronize()
        return self._output.host[: rows * self._vision.hidden_size].reshape(rows, -1).copy()
