"""The building half of TensorRT's double. A plan is the graph, the profiles and the plugins' fields, pickled."""

import contextlib
import pickle
from dataclasses import dataclass

import numpy as np
import onnx
from cuda.bindings import driver as cuda

from enginebox.trt_plugins import probe
from enginebox.trt_plugins.driver import Device, call

from . import trt_types as trt
from .trt_network import Failure, Network, calling, describe, enqueue_plugin, node_attributes
from .trt_types import Strict

_JUNK = 0x7F
_FIELD_TYPES = {trt.PluginFieldType.INT64: np.int64, trt.PluginFieldType.FLOAT32: np.float32}


@dataclass
class Plan:
    version: str
    arch: str
    model: bytes
    profiles: list
    plugins: list
    activation_bytes: int
    is_capturable: bool


@contextlib.contextmanager
def logging_failure(logger):
    """What follows the block runs only after a failure."""
    try:
        yield
    except Failure as failure:
        logger.log(trt.ILogger.Severity.ERROR, str(failure))


def make_plugin(registry, key, fields, phase):
    creator = registry._find(key)
    if creator is None:
        raise Failure(f"Cannot find the plugin {key}.")
    plugin = calling(creator.create_plugin, key[0], trt.PluginFieldCollection(fields), phase)
    core = plugin.get_capability_interface(trt.PluginCapabilityType.CORE)
    assert (core.plugin_name, core.plugin_version, core.plugin_namespace) == key and plugin.num_outputs == 1
    return plugin


class INetworkDefinition(Strict):
    pass


class OnnxParser(Strict):
    def __init__(self, network, logger):
        self._network = network
        self._errors = []

    @property
    def num_errors(self):
        return len(self._errors)

    def get_error(self, index):
        return self._errors[index]

    def parse_from_file(self, model):
        definition = self._network
        definition._graph = Network(onnx.load(model))
        try:
            definition._plugins = [self._plugin(node) for node in definition._graph.plugin_nodes]
        except Failure as failure:
            self._errors.append(failure)
        return not self._errors

    def _plugin(self, node):
        attributes = node_attributes(node)
        key = node.op_type, attributes["plugin_version"], attributes["plugin_namespace"]
        creator = self._library.registry._find(key)
        fields = [
            trt.PluginField(
                field.name, np.array([attributes[field.name]], _FIELD_TYPES[field.type]), field.type
            )
            for field in (creator.field_names if creator else ())
            if field.name in attributes  # the real parser warns of one that is missing, and leaves it out
        ]
        return key, make_plugin(self._library.registry, key, fields, trt.TensorRTPhase.BUILD)


class IOptimizationProfile(Strict):
    def __init__(self):
        self._shapes = {}

    def set_shape(self, input, min, opt, max):
        if not all(least <= typical <= most for least, typical, most in zip(min, opt, max, strict=True)):
            raise RuntimeError("The shapes are inconsistent.")
        self._shapes[input] = min, opt, max


class ITimingCache(Strict):
    def __init__(self, content):
        self._content = content

    def serialize(self):
        return memoryview(self._content)


class IBuilderConfig(Strict):
    settable = ("max_aux_streams",)

    def __init__(self):
        self._profiles = []
        self._flags = set()
        self._timings = self._arch = None

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._shapes)
        return len(self._profiles) - 1


class MainlineBuilderConfig(IBuilderConfig):
    settable = (*IBuilderConfig.settable, "build_route")
    all_build_routes = '{"peep:match_dual_gemm": {}}'

    def create_timing_cache(self, serialized_timing_cache):
        content = bytes(serialized_timing_cache)
        return None if content.strip(b"t") else ITimingCache(content)

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timings = cache
        return True


class RtxBuilderConfig(IBuilderConfig):
    settable = (*IBuilderConfig.settable, "num_compute_capabilities")

    def set_flag(self, flag):
        self._flags.add(flag)

    def set_compute_capability(self, compute_capability, index):
        self._arch = f"sm{compute_capability.value}"
        return index < self.num_compute_capabilities


class IStreamWriter:
    pass


class Builder(Strict):
    def __init__(self, logger):
        self._logger = logger

    def create_network(self, flags=0):
        assert flags == 1 << trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return INetworkDefinition()

    def create_builder_config(self):
        return RtxBuilderConfig() if self._library.is_rtx else MainlineBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network_to_stream(self, network, config, writer):
        assert isinstance(writer, IStreamWriter)
        with logging_failure(self._logger):
            plan = pickle.dumps(self._plan(network, config))
            return writer.write(plan) == len(plan)
        return False

    def _plan(self, network, config):
        graph, is_rtx = network._graph, self._library.is_rtx
        plugins = [calling(plugin.clone) for _, plugin in network._plugins]
        activation_bytes = 0
        for profile in config._profiles:
            varying = [name for name in graph.inputs if name not in graph.fixed_shapes]
            least, typical, most = (
                graph.fixed_shapes | {name: profile[name][at] for name in varying} for at in range(3)
            )
            graph.check_dimensions(typical)
            activation_bytes = max(activation_bytes, graph.layout(graph.examples(most, plugins))[1])
            examples = graph.examples(least, plugins)
            for node, plugin in zip(graph.plugin_nodes, plugins, strict=True):
                _configure(plugin, node, examples)
                if not is_rtx:
                    _time_on_junk(plugin, node, examples)
        if config._timings:
            config._timings._content += b"t"  # one for each build

        stored = [
            (key, [(field.name, field.data, field.type) for field in plugin.get_fields_to_serialize()])
            for (key, _), plugin in zip(network._plugins, plugins, strict=True)
        ]
        return Plan(
            version=self._library.version,
            arch=config._arch or probe.find_gpu().arch,
            model=graph.model.SerializeToString(),
            profiles=config._profiles,
            plugins=stored,
            activation_bytes=activation_bytes,
            is_capturable=not is_rtx or trt.BuilderFlag.REQUIRE_USER_ALLOCATION in config._flags,
        )


def _configure(plugin, node, examples):
    def described(format):
        return [
            trt.DynamicPluginTensorDesc(describe(examples[name], format))
            for name in (*node.input, *node.output)
        ]

    count = len(node.input)
    linear, packed = described(trt.TensorFormat.LINEAR), described(trt.TensorFormat.CHW2)
    for position in range(len(linear)):
        if not calling(plugin.supports_format_combination, position, linear, count):
            raise Failure(f"{node.name} supports no format for its tensor {position}.")
        assert not calling(plugin.supports_format_combination, position, packed, count)
    calling(plugin.configure_plugin, linear[:count], linear[count:])
    calling(plugin.set_tactic, 0)


def _time_on_junk(plugin, node, examples):
    with contextlib.closing(Device()) as device:
        addresses = {}
        for name in (*node.input, *node.output):
            addresses[name] = device.allocate(examples[name].nbytes)
            call(cuda.cuMemsetD8Async, addresses[name], _JUNK, examples[name].nbytes, device.stream)
        enqueue_plugin(plugin, node, examples, addresses, device.stream)
        device.synchronize()
