"""The IPluginV3 that stands for PagedAttention inside an engine."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
from typing import Any, Callable, Iterator, get_type_hints

import numpy as np

from . import driver
from .errors import GpuError
from .interface import PLUGIN_NAME, PLUGIN_NAMESPACE, PLUGIN_VERSION, LayerAttributes
from .paged_attention import Batch, PagedAttention

_QKV, _CONTEXT_LENS, _BLOCK_TABLES, _POSITION_TERMS = 0, 3, 4, 5
_FIELD_TYPES = {
    name: np.int64 if kind is int else np.float32 for name, kind in get_type_hints(LayerAttributes).items()
}


class PluginHost:
    """What all of a process's plugins share: the pool to use, and the last exception that one of them raised.

    TensorRT also enqueues plugins by itself, with junk inputs, while it builds and tunes. So a plugin has
    a pool only inside `using`, and otherwise just zeroes its output.
    """

    def __init__(self) -> None:
        self.attention: PagedAttention | None = None
        self.layers_run = 0
        self.failure: BaseException | None = None

    @contextlib.contextmanager
    def using(self, attention: PagedAttention | None) -> Iterator[None]:
        self.attention = attention
        self.layers_run = 0
        try:
            yield
        finally:
            self.attention = None

    def raise_failure(self) -> None:
        """TensorRT only prints what a callback raises, so call this after each call into it."""
        failure, self.failure = self.failure, None
        if failure is None:
            return
        if isinstance(failure, GpuError) or not isinstance(failure, Exception):
            raise failure
        raise GpuError(f"The {PLUGIN_NAME} plugin failed: {type(failure).__name__}: {failure}") from failure

    def reporting(self, callback: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(callback)
        def reported(*arguments: Any) -> Any:
            try:
                return callback(*arguments)
            except BaseException as error:
                self.failure = self.failure or error
                raise

        return reported


# The registry does not own its creators, so they are kept alive here.
_registered: dict[Any, tuple[PluginHost, Any]] = {}


def register(trt: Any) -> PluginHost:
    """`trt` is either TensorRT's module, which is why the classes are defined inside functions."""
    if trt not in _registered:
        host = PluginHost()
        creator = _creator_class(trt, host, _plugin_class(trt, host))()
        if not trt.get_plugin_registry().register_creator(creator, PLUGIN_NAMESPACE):
            raise GpuError(f"TensorRT refused to register the {PLUGIN_NAME} plugin.")
        _registered[trt] = host, creator
    return _registered[trt][0]


def _fields(trt: Any, arrays: dict[str, Any]) -> Any:
    kinds = {np.int64: trt.PluginFieldType.INT64, np.float32: trt.PluginFieldType.FLOAT32}
    return trt.PluginFieldCollection(
        [trt.PluginField(name, array, kinds[_FIELD_TYPES[name]]) for name, array in arrays.items()]
    )


def _plugin_class(trt: Any, host: PluginHost) -> Any:
    class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):  # type: ignore[misc]
        def __init__(self, attributes: LayerAttributes) -> None:
            trt.IPluginV3.__init__(self)
            trt.IPluginV3OneCore.__init__(self)
            trt.IPluginV3OneBuild.__init__(self)
            trt.IPluginV3OneRuntime.__init__(self)
            self.plugin_name = PLUGIN_NAME
            self.plugin_version = PLUGIN_VERSION
            self.plugin_namespace = PLUGIN_NAMESPACE
            self.num_outputs = 1
            self.timing_cache_id = "any layer"  # there is one tactic, so nothing is gained by timing each
            self._attributes = attributes
            # TensorRT keeps pointers into these.
            self._arrays = {
                name: np.array([getattr(attributes, name)], kind) for name, kind in _FIELD_TYPES.items()
            }
            self._fields = _fields(trt, self._arrays)
            # TensorRT deletes the C++ half of a plugin. If that let go of the last reference to the Python
            # half, Python would delete it a second time. So one reference is never given back.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

        def get_capability_interface(self, capability: Any) -> Any:
            return self

        @host.reporting
        def clone(self) -> Any:
            return Plugin(self._attributes)

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return self._fields

        @host.reporting
        def get_output_data_types(self, input_types: list[Any]) -> list[Any]:
            return [input_types[_QKV]]

        @host.reporting
        def get_output_shapes(self, inputs: list[Any], shape_inputs: list[Any], builder: Any) -> list[Any]:
            shape = trt.DimsExprs(2)
            shape[0] = inputs[_QKV][0]
            shape[1] = builder.constant(self._attributes.num_heads * self._attributes.head_dim)
            return [shape]

        @host.reporting
        def supports_format_combination(self, position: int, tensors: list[Any], num_inputs: int) -> bool:
            tensor = tensors[position].desc
            if position == _QKV:
                allowed = [trt.DataType.HALF, trt.DataType.BF16]
            elif position == num_inputs:
                allowed = [tensors[_QKV].desc.type]
            else:
                allowed = [trt.DataType.FLOAT if position == _POSITION_TERMS else trt.DataType.INT32]
            return tensor.format == trt.TensorFormat.LINEAR and tensor.type in allowed

        def configure_plugin(self, inputs: list[Any], outputs: list[Any]) -> None:
            """Required, but all that depends on shapes is worked out in `enqueue`."""

        def on_shape_change(self, inputs: list[Any], outputs: list[Any]) -> None:
            """Likewise."""

        def set_tactic(self, tactic: int) -> None:
            """There is only the default."""

        @host.reporting
        def enqueue(
            self,
            input_descs: Any,
            output_descs: Any,
            inputs: list[int],
            outputs: list[int],
            workspace: int,
            stream: int,
        ) -> None:
            if host.attention is None:
                driver.zero(outputs[0], 2 * math.prod(output_descs[0].dims), stream)
                return
            qkv, slots, query_starts, context_lens, block_tables, *position_terms = inputs
            batch = Batch(
                qkv=qkv,
                slots=slots,
                query_starts=query_starts,
                context_lens=context_lens,
                block_tables=block_tables,
                position_terms=position_terms[0] if position_terms else 0,
                output=outputs[0],
                tokens=input_descs[_QKV].dims[0],
                sequences=input_descs[_CONTEXT_LENS].dims[0],
                table_width=input_descs[_BLOCK_TABLES].dims[1],
            )
            host.attention.enqueue(self._attributes, batch, stream)
            host.layers_run += 1

    return Plugin


def _creator_class(trt: Any, host: PluginHost, plugin_class: Any) -> Any:
    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name = PLUGIN_NAME
            self.plugin_version = PLUGIN_VERSION
            self.plugin_namespace = PLUGIN_NAMESPACE
            self._arrays = {name: np.zeros(1, kind) for name, kind in _FIELD_TYPES.items()}
            self._fields = self.field_names = _fields(trt, self._arrays)

        @host.reporting
        def create_plugin(self, name: str, fields: Any, phase: Any) -> Any:
            values = {field.name: field.data[0].item() for field in fields if field.name in _FIELD_TYPES}
            return plugin_class(LayerAttributes(**values))

    return Creator
