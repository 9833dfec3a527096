"""Puts TensorRT's double together as either of the two modules."""

import importlib.machinery
import importlib.util
from types import SimpleNamespace

from . import trt_types

VERSIONS = {"tensorrt": "11.4.0.106", "tensorrt_rtx": "1.7.1.116"}

_COMMON = """
DataType DimsExprs DynamicPluginTensorDesc ExecutionContextAllocationStrategy IExprBuilder ILogger
IPluginCreatorV3One IPluginRegistry IPluginV3 IPluginV3OneBuild IPluginV3OneCore IPluginV3OneRuntime
NetworkDefinitionCreationFlag PluginCapabilityType PluginField PluginFieldCollection PluginFieldType
PluginTensorDesc TensorFormat TensorRTPhase
"""
_RTX_ONLY = "BuilderFlag ComputeCapability DynamicShapesKernelSpecializationStrategy"


def make_module(name, version=None, lazily=False):
    """Lazily, it costs nothing in the many child processes that ask only for its version."""
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader=None))
    module.__version__ = version or VERSIONS[name]

    def fill_and_get(attribute):
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        del module.__getattr__
        _fill(module)
        return getattr(module, attribute)

    if lazily:
        module.__getattr__ = fill_and_get
    else:
        _fill(module)
    return module


def _fill(module):
    from . import trt_builder, trt_runtime

    is_rtx = module.__name__ == "tensorrt_rtx"
    library = SimpleNamespace(is_rtx=is_rtx, version=module.__version__, registry=trt_types.IPluginRegistry())
    module.get_plugin_registry = lambda: library.registry
    for each in _COMMON.split() + (_RTX_ONLY.split() if is_rtx else []):
        setattr(module, each, getattr(trt_types, each))
    for root in (trt_builder.Builder, trt_builder.OnnxParser, trt_runtime.Runtime):
        setattr(module, root.__name__, type(root.__name__, (root,), {"_library": library}))

    module.ICudaEngine = trt_runtime.ICudaEngine
    module.IStreamWriter = trt_builder.IStreamWriter
    module.IOptimizationProfile = trt_builder.IOptimizationProfile
    if is_rtx:
        module.IBuilderConfig = trt_builder.RtxBuilderConfig
        module.IExecutionContext = trt_runtime.RtxExecutionContext
        module.IRuntimeCache = trt_runtime.IRuntimeCache
        module.IRuntimeConfig = trt_runtime.RtxRuntimeConfig
    else:
        module.IBuilderConfig = trt_builder.MainlineBuilderConfig
        module.IExecutionContext = trt_runtime.IExecutionContext
        module.IRuntimeConfig = trt_runtime.IRuntimeConfig
        module.ITimingCache = trt_builder.ITimingCache
