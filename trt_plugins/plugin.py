"""The IPluginV3s that stand for our operations inside an engine."""

from __future__ import annotations

import ctypes
import math
from typing import Any, get_type_hints

import numpy as np

from . import driver
from .errors import GpuError
from .host import PluginHost
from .interface import PLUGIN_NAMESPACE, PLUGIN_VERSION
from .operations import OPERATIONS, Operation

# The registry does not own its creators, so they are kept alive here.
_creators: list[Any] = []


def register(trt: Any) -> PluginHost:
    """Once for either TensorRT's module, which is why the classes are defined inside functions."""
    host = PluginHost()
    for operation in OPERATIONS:
        creator = make_creator(trt, host, operation)
        if not trt.get_plugin_registry().register_creator(creator, PLUGIN_NAMESPACE):
            raise GpuError(f"TensorRT refused to register the {operation.name} plugin.")
        _creators.append(creator)
    return host


def _field_types(operation: Operation) -> dict[str, Any]:
    hints = get_type_hints(operation.attributes)
    return {name: np.int64 if kind is int else np.float32 for name, kind in hints.items()}


def _fields(trt: Any, arrays: dict[str, Any]) -> Any:
    kinds = {np.int64: trt.PluginFieldType.INT64, np.float32: trt.PluginFieldType.FLOAT32}
    return trt.PluginFieldCollection(
        [trt.PluginField(name, array, kinds[array.dtype.type]) for name, array in arrays.items()]
    )


def _plugin_class(trt: Any, host: PluginHost, operation: Operation) -> Any:
    field_types = _field_types(operation)
    reporting = host.reporting(operation.name)

    class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):  # type: ignore[misc]
        def __init__(self, attributes: Any) -> None:
            trt.IPluginV3.__init__(self)
            trt.IPluginV3OneCore.__init__(self)
            trt.IPluginV3OneBuild.__init__(self)
            trt.IPluginV3OneRuntime.__init__(self)
            self.plugin_name = operation.name
            self.plugin_version = PLUGIN_VERSION
            self.plugin_namespace = PLUGIN_NAMESPACE
            self.num_outputs = 1
            self.timing_cache_id = "any layer"  # there is one tactic, so nothing is gained by timing each
            self._attributes = attributes
            # TensorRT keeps pointers into these.
            self._arrays = {
                name: np.array([getattr(attributes, name)], kind) for name, kind in field_types.items()
            }
            self._fields = _fields(trt, self._arrays)
            # TensorRT deletes the C++ half of a plugin. If that let go of the last reference to the Python
            # half, Python would delete it a second time. So one reference is never given back.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

        def get_capability_interface(self, capability: Any) -> Any:
            return self

        @reporting
        def clone(self) -> Any:
            return Plugin(self._attributes)

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return self._fields

        @reporting
        def get_output_data_types(self, input_types: list[Any]) -> list[Any]:
            return [input_types[0]]

        @reporting
        def get_output_shapes(self, inputs: list[Any], shape_inputs: list[Any], builder: Any) -> list[Any]:
            shape = trt.DimsExprs(2)
            shape[0] = inputs[0][0]
            width = operation.width
            shape[1] = builder.constant(width(self._attributes)) if width else inputs[0][1]
            return [shape]

        @reporting
        def supports_format_combination(self, position: int, tensors: list[Any], num_inputs: int) -> bool:
            tensor = tensors[position].desc
            if position == 0:
                allowed = [trt.DataType.HALF, trt.DataType.BF16]
            elif position == num_inputs or position in operation.activation_inputs:
                allowed = [tensors[0].desc.type]
            else:
                allowed = [trt.DataType.FLOAT if position in operation.float_inputs else trt.DataType.INT32]
            return tensor.format == trt.TensorFormat.LINEAR and tensor.type in allowed

        def configure_plugin(self, inputs: list[Any], outputs: list[Any]) -> None:
            """Required, but all that depends on shapes is worked out in `enqueue`."""

        def on_shape_change(self, inputs: list[Any], outputs: list[Any]) -> None:
            """Likewise."""

        def set_tactic(self, tactic: int) -> None:
            """There is only the default."""

        @reporting
        def enqueue(
            self,
            input_descs: Any,
            output_descs: Any,
            inputs: list[int],
            outputs: list[int],
            workspace: int,
            stream: int,
        ) -> None:
            run = host.current_run()
            arguments = self._attributes, input_descs, inputs, outputs[0], stream
            if run is None or not operation.enqueue(run, *arguments):
                driver.zero(outputs[0], 2 * math.prod(output_descs[0].dims), stream)

    return Plugin


def make_creator(trt: Any, host: PluginHost, operation: Operation) -> Any:
    field_types = _field_types(operation)
    plugin_class = _plugin_class(trt, host, operation)

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name = operation.name
            self.plugin_version = PLUGIN_VERSION
            self.plugin_namespace = PLUGIN_NAMESPACE
            self._arrays = {name: np.zeros(1, kind) for name, kind in field_types.items()}
            self._fields = self.field_names = _fields(trt, self._arrays)

        @host.reporting(operation.name)
        def create_plugin(self, name: str, fields: Any, phase: Any) -> Any:
            values = {field.name: field.data[0].item() for field in fields if field.name in field_types}
            return plugin_class(operation.attributes(**values))

    return Creator()
