"""The running half of TensorRT's double. It holds its caller to the order that NvInferRuntime.h prescribes."""

import pickle
import weakref

import onnx
from cuda.bindings import driver as cuda

from enginebox.trt_plugins import probe
from enginebox.trt_plugins.driver import call
from enginebox.trt_plugins.errors import GpuError

from . import trt_types as trt
from .trt_builder import logging_failure, make_plugin
from .trt_network import ALIGNMENT, Execution, Failure, Network, calling
from .trt_types import Strict

_KERNEL_CACHE = b"compiled kernels"


def _require(condition, message):
    if not condition:
        raise Failure(message)


class Runtime(Strict):
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        with logging_failure(self._logger):
            try:
                plan = pickle.loads(serialized_engine)
            except pickle.UnpicklingError:
                raise Failure("Serialization assertion failed: the magic tag does not match.") from None
            _require((plan.version, plan.arch) == (self._library.version, probe.find_gpu().arch), "Bad plan.")
            return ICudaEngine(self, plan)
        return None


class ICudaEngine(Strict):
    def __init__(self, runtime, plan):
        self._logger, self._library, self._plan = runtime._logger, runtime._library, plan
        self._network = Network(onnx.load_from_string(plan.model))
        self._plugins = [
            make_plugin(
                self._library.registry,
                key,
                [trt.PluginField(*each) for each in fields],
                trt.TensorRTPhase.RUNTIME,
            )
            for key, fields in plan.plugins
        ]

    @property
    def device_memory_size_v2(self):
        return self._plan.activation_bytes

    def create_runtime_config(self):
        return RtxRuntimeConfig() if self._library.is_rtx else IRuntimeConfig()

    def create_execution_context(self, runtime_config=None):
        assert runtime_config._strategy == trt.ExecutionContextAllocationStrategy.USER_MANAGED
        with logging_failure(self._logger):
            return (RtxExecutionContext if self._library.is_rtx else IExecutionContext)(self, runtime_config)
        return None


class IRuntimeConfig(Strict):
    _strategy = trt.ExecutionContextAllocationStrategy.STATIC

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy


class RtxRuntimeConfig(IRuntimeConfig):
    settable = ("dynamic_shapes_kernel_specialization_strategy",)

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        return isinstance(cache, IRuntimeCache)


class IRuntimeCache(Strict):
    def serialize(self):
        return memoryview(_KERNEL_CACHE)

    def deserialize(self, blob):
        return blob == _KERNEL_CACHE

    def reset(self):
        return True


class IExecutionContext(Strict):
    def __init__(self, engine, config):
        self._engine, self._config = engine, config
        self._plugins = [calling(plugin.attach_to_context, None) for plugin in engine._plugins]
        self._profile = engine._plan.profiles[0]
        self._shapes, self._addresses = {}, {}
        self._activations = self._execution = None
        self._captured = []
        # Work that is still on the stream needs its buffers, so they all last as long as the context.
        self._executions = executions = []
        weakref.finalize(self, lambda: [each.free() for each in executions]).atexit = False

    def set_optimization_profile_async(self, profile_index, stream_handle):
        if profile_index >= len(self._engine._plan.profiles):
            raise RuntimeError("Error in set optimization profile async.")
        self._profile = self._engine._plan.profiles[profile_index]
        self._shapes = {}
        self._forget_shapes()
        return True

    def set_device_memory(self, memory, size):
        if memory % ALIGNMENT == 0 and size >= self._engine.device_memory_size_v2:
            self._activations = memory

    def set_tensor_address(self, name, memory):
        network = self._engine._network
        with logging_failure(self._engine._logger):
            _require(name in (*network.inputs, network.output), f"{name} is neither input nor output.")
            _require(memory and memory % ALIGNMENT == 0, f"{name} is not aligned.")
            self._addresses[name] = memory
            return True
        return False

    def set_input_shape(self, name, shape):
        with logging_failure(self._engine._logger):
            least, _, most = self._profile[name]
            is_within = all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True))
            _require(is_within, f"The shape {shape} of {name} is outside the profile.")
            if self._shapes.get(name) != shape:
                self._forget_shapes()
            self._shapes[name] = shape
            return True
        return False

    def execute_async_v3(self, stream_handle):
        with logging_failure(self._engine._logger):
            try:
                self._enqueue(stream_handle)
            except GpuError as error:
                raise Failure(f"Cuda Runtime ({error})") from None
            return True
        return False

    def _enqueue(self, stream):
        network = self._engine._network
        _require(self._activations, "The context has no device memory.")
        shapes = network.fixed_shapes | self._shapes
        _require(len(shapes) == len(network.inputs), "Not all shapes are specified.")
        _require(len(self._addresses) == len(network.inputs) + 1, "Not all addresses are set.")
        if int(call(cuda.cuStreamIsCapturing, stream)):
            _require(self._execution, "The first enqueue after a change of shape cannot be captured.")
            self._captured.append(self._execution)
        if self._execution is None:
            self._execution = Execution(network, self._plugins, shapes)
            self._executions.append(self._execution)
        self._execution.enqueue(self._addresses, self._activations, stream)

    def _forget_shapes(self):
        self._execution = None
        for execution in self._captured:
            execution.is_stale = True


class RtxExecutionContext(IExecutionContext):
    def is_stream_capturable(self, stream):
        strategy = self._config.dynamic_shapes_kernel_specialization_strategy
        return self._engine._plan.is_capturable and strategy == type(strategy).EAGER
