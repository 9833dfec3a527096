"""The plugin's package knows nothing of ours, so its errors are translated at this border."""

from __future__ import annotations

import contextlib
from typing import Iterator

from ....trt_plugins.driver import Device
from ....trt_plugins.errors import GpuError
from ...errors import DeviceError, EngineboxError


@contextlib.contextmanager
def translated(device: Device | None = None) -> Iterator[None]:
    """The device itself is asked whether it can go on, because TensorRT hides CUDA's error codes."""
    try:
        yield
    except GpuError as error:
        if device is not None and not device.is_sound():
            raise DeviceError(
                f"The GPU has faulted, and this process cannot use it again: {error}"
            ) from error
        raise EngineboxError(str(error)) from error
