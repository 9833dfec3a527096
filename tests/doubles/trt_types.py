"""The plain types of TensorRT's double. A name that is not declared here cannot be read or set."""

import enum

import numpy as np


class Strict:
    """`settable` lists the properties of the real class that may be assigned."""

    settable = ()

    def __setattr__(self, name, value):
        if not name.startswith("_") and name not in self.settable:
            raise AttributeError(f"{type(self).__name__} has no property {name}")
        super().__setattr__(name, value)


class DataType(enum.Enum):
    FLOAT = 0
    HALF = 1
    INT32 = 3
    BF16 = 7


class TensorFormat(enum.Enum):
    LINEAR = 0
    CHW2 = 1


class PluginFieldType(enum.Enum):
    FLOAT32 = 1
    INT64 = 10


class TensorRTPhase(enum.Enum):
    BUILD = 0
    RUNTIME = 1


class PluginCapabilityType(enum.Enum):
    CORE = 0
    BUILD = 1
    RUNTIME = 2


class NetworkDefinitionCreationFlag(enum.IntEnum):
    STRONGLY_TYPED = 0


class ExecutionContextAllocationStrategy(enum.Enum):
    STATIC = 0
    USER_MANAGED = 2


class ILogger:
    class Severity(enum.Enum):
        INTERNAL_ERROR = 0
        ERROR = 1
        WARNING = 2

    def log(self, severity, msg):
        raise NotImplementedError


class PluginField:
    def __init__(self, name, data, type):
        assert data.dtype == {PluginFieldType.FLOAT32: np.float32, PluginFieldType.INT64: np.int64}[type]
        self.name, self.data, self.type = name, data, type

    fields = ("name", "data", "type")


class PluginFieldCollection(list):
    pass


class PluginTensorDesc:
    def __init__(self, dims, type, format=TensorFormat.LINEAR):
        self.dims, self.type, self.format = dims, type, format

    fields = ("dims", "type", "format")


class DynamicPluginTensorDesc:
    def __init__(self, desc):
        self.desc = desc

    fields = ("desc",)


class DimsExprs(list):
    def __init__(self, length):
        super().__init__([None] * length)


class IExprBuilder:
    def constant(self, value):
        return value


class IPluginV3:
    pass


class IPluginV3OneCore:
    fields = ("plugin_name", "plugin_version", "plugin_namespace")


class IPluginV3OneBuild:
    fields = ("num_outputs", "timing_cache_id")


class IPluginV3OneRuntime:
    pass


class IPluginCreatorV3One:
    fields = ("name", "plugin_version", "plugin_namespace", "field_names")


class IPluginRegistry(Strict):
    def __init__(self):
        self._creators = {}

    def register_creator(self, creator, plugin_namespace=""):
        key = creator.name, creator.plugin_version, plugin_namespace
        return self._creators.setdefault(key, creator) is creator

    def _find(self, key):
        return self._creators.get(key)


# Only TensorRT-RTX has the rest.


class BuilderFlag(enum.Enum):
    REQUIRE_USER_ALLOCATION = enum.auto()


class ComputeCapability(enum.Enum):
    SM80 = 80
    SM86 = 86
    SM89 = 89
    SM120 = 120
    SM121 = 121


class DynamicShapesKernelSpecializationStrategy(enum.Enum):
    LAZY = 0
    EAGER = 1
