"""A deserialised engine and its execution contexts."""

from __future__ import annotations

import mmap
from typing import Any

from ....trt_plugins.checks import checker_for
from ....trt_plugins.cubins import Cubins
from ....trt_plugins.driver import Device
from ....trt_plugins.errors import GpuError
from ....trt_plugins.interface import PRODUCT_PLUGIN_NAME
from ....trt_plugins.packed_products import SUM_SPLITS, PackedProducts
from ....trt_plugins.paged_attention import StepAttention
from ...bundle.bundle import KERNELS, PLAN, Bundle
from ...bundle.disk_cache import recall, remember


class LoadedPlan:
    """Contexts are known by number. Only one runs at a time, so they share their activation memory."""

    def __init__(
        self, trt: Any, device: Device, bundle: Bundle, addresses: dict[str, int], name: str = PLAN
    ) -> None:
        self._trt = trt
        self._check = check = checker_for(trt)
        self._device = device
        self._addresses = addresses
        self._num_layers = bundle.manifest.geometry.num_layers
        self._is_rtx = bundle.manifest.target == "tensorrt-rtx"
        self._contexts: list[Any] = []
        self._configs: list[Any] = []
        self._jit_cache: Any = None
        self._jit_cache_name = f"jit/{bundle.record(name).sha256}"
        self._is_decoder = name == PLAN
        cubins = Cubins(device, bundle.path / KERNELS)
        self.launchers: dict[str, Any] = {}
        """What each run lends to the plugins, by their names. A graph keeps what it was captured with."""
        if SUM_SPLITS in cubins.index.kernels:
            self.launchers[PRODUCT_PLUGIN_NAME] = PackedProducts(device, cubins)

        self._runtime = check(trt.Runtime(check.logger), "start")
        device.on_close(self._release)
        with bundle.file(name).open("rb") as file, mmap.mmap(
            file.fileno(), 0, access=mmap.ACCESS_READ
        ) as plan:
            engine = self._runtime.deserialize_cuda_engine(plan)
        self._engine = check(
            engine, f"load {bundle.file(name)} (`enginebox inspect` shows the memory it needs)"
        )
        self._activation_bytes = self._engine.device_memory_size_v2
        self._activations = device.allocate(self._activation_bytes)

    def add_context(self, profile: int, is_captured: bool = False) -> int:
        check = self._check
        config = self._runtime_config(is_captured)
        context = check(self._engine.create_execution_context(config), "make an execution context")
        self._contexts.append(context)
        self._configs.append(config)
        try:
            is_chosen = context.set_optimization_profile_async(profile, self._device.stream)
        except RuntimeError:  # the binding raises where the others return False
            is_chosen = False
        check(is_chosen, "choose a profile")
        context.set_device_memory(self._activations, self._activation_bytes)
        for name, address in self._addresses.items():
            check(context.set_tensor_address(name, address), f"bind {name}")
        return len(self._contexts) - 1

    def set_shapes(self, context: int, shapes: dict[str, tuple[int, ...]]) -> None:
        for name, shape in shapes.items():
            self._check(
                self._contexts[context].set_input_shape(name, shape), f"give {name} the shape {shape}"
            )

    def enqueue(self, context: int, attention: StepAttention | None) -> None:
        """With no `attention`, a decoder's plugins only zero their output. A vision tower needs none."""
        is_warm_up = self._is_decoder and attention is None
        with self._check.plugins.using(attention, {} if is_warm_up else self.launchers) as run:
            self._check(self._contexts[context].execute_async_v3(self._device.stream), "run the engine")
        if attention and run.layers != self._num_layers:
            raise GpuError(f"TensorRT ran {run.layers} of the model's {self._num_layers} attention layers.")

    def capture(self, context: int, attention: StepAttention) -> int:
        """The context must have run with its present shapes, and must keep them."""
        if self._is_rtx:
            self._check(self._contexts[context].is_stream_capturable(self._device.stream), "allow a capture")
        return self._device.capture(lambda: self.enqueue(context, attention))

    def save_jit_cache(self) -> None:
        if self._jit_cache is not None:
            remember(
                self._jit_cache_name, self._check(self._jit_cache.serialize(), "save its compiled kernels")
            )

    def _runtime_config(self, is_captured: bool) -> Any:
        trt, check = self._trt, self._check
        config = check(self._engine.create_runtime_config(), "make a runtime configuration")
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if not self._is_rtx:
            return config

        # RTX compiles kernels as shapes turn up. A graph would keep the slow stand-ins that it runs meanwhile.
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = (
            strategies.EAGER if is_captured else strategies.LAZY
        )
        if self._jit_cache is None:
            self._jit_cache = check(config.create_runtime_cache(), "make a kernel cache")
            stored = recall(self._jit_cache_name)
            if stored and not self._jit_cache.deserialize(stored):
                check(self._jit_cache.reset(), "reset its kernel cache")
        check(config.set_runtime_cache(self._jit_cache), "use its kernel cache")
        return config

    def _release(self) -> None:
        # Each must go before what it was made from.
        self._contexts.clear()
        self._jit_cache = None
        self._configs.clear()
        self._engine = None
        self._runtime = None
