"""Prints the extra that gives a target on this machine's driver. It needs enginebox installed, with no extra.

With no target, that is mainline TensorRT if there is a GPU that it can use. `enginebox serve` says why if not.
"""

import contextlib
import sys

from enginebox.trt_plugins import bindings, extras, probe
from enginebox.trt_plugins.errors import GpuError

target = sys.argv[1] if len(sys.argv) > 1 else ""
gpu = probe.gpu_at_hand()
if gpu and not target:
    with contextlib.suppress(GpuError):
        probe.check_usable(gpu)
        target = "tensorrt"
if target in bindings.MODULES:
    print(extras.extra_for(target, gpu))
