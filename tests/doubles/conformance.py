"""Lists where TensorRT's double differs from the real bindings: `python -m doubles.conformance REAL DOUBLE`.

The product runs on the double, which has no names beyond these. So what passes both exists in TensorRT.
"""

import enum
import importlib
import inspect
import json
import re
import sys

import numpy as np

from enginebox.trt_plugins.host import PluginHost
from enginebox.trt_plugins.operations import OPERATIONS
from enginebox.trt_plugins.plugin import make_creator

from .trt_module import make_module


def differences(real, double, path):
    if inspect.isclass(double) and issubclass(double, enum.Enum):
        yield from (
            f"{path}.{name} is missing" for name in double.__members__ if name not in real.__members__
        )
        return
    if inspect.isfunction(double):
        yield from _signature_differences(real, double, path)
        return
    if not (inspect.isclass(double) or inspect.ismodule(double)):
        return

    for name in (*getattr(double, "settable", ()), *getattr(double, "fields", ())):
        found = getattr(real, name, None)
        if not isinstance(found, property) or (name in getattr(double, "settable", ()) and not found.fset):
            yield f"{path}.{name} is no such property"
    for name in set(dir(double)) - {"settable", "fields", *dir(list)}:
        if name.startswith("_"):
            continue
        if hasattr(real, name):
            yield from differences(getattr(real, name), getattr(double, name), f"{path}.{name}")
        else:
            yield f"{path}.{name} is missing"


def _signature_differences(real, double, path):
    """pybind11 gives each overload's signature in the docstring."""
    ours = [name for name in inspect.signature(double).parameters if name != "self"]
    overloads = re.findall(rf"^(?:\d+\. )?{real.__name__}\((.*)\) -> ", real.__doc__, re.MULTILINE)
    theirs = [[name for name in re.findall(r"(?:^|, )(\w+): ", each) if name != "self"] for each in overloads]
    if not any(ours == each or (len(ours) == len(each) and each[0] == "arg0") for each in theirs):
        yield f"{path} takes {theirs}, not {ours}"


def plugin_differences(real, operation):
    """Makes one of our plugins from the real classes, and calls what needs neither a builder nor a GPU."""
    creator = make_creator(real, PluginHost(), operation)
    values = {field.name: np.array([place], field.data.dtype) for place, field in enumerate(creator._fields)}
    fields = real.PluginFieldCollection(
        [real.PluginField(field.name, values[field.name], field.type) for field in creator._fields]
    )
    made = creator.create_plugin("layer", fields, real.TensorRTPhase.RUNTIME).attach_to_context(None)
    stored = {field.name: field.data for field in made.get_fields_to_serialize()}
    if stored != values:
        yield f"the plugin stores {stored}, not {values}"

    # A subclass takes any attribute, so a misspelt property would pass unnoticed, and so would a callback.
    for instance in (creator, made):
        yield from (f"{name} is no property" for name in vars(instance) if not name.startswith("_"))
        bases = type(instance).__bases__
        for name, method in vars(type(instance)).items():
            if name.startswith("_"):
                continue
            declared = next((getattr(base, name) for base in bases if hasattr(base, name)), None)
            if declared is None:
                yield f"TensorRT has no callback {name}"
            elif _argument_count(declared) != len(inspect.signature(method).parameters):
                yield f"the callback {name} is declared as {declared.__doc__.splitlines()[0]}"


def _argument_count(function):
    return len(re.findall(r"\w+: ", function.__doc__.splitlines()[0]))


if __name__ == "__main__":
    real_module = importlib.import_module(sys.argv[1])
    found = list(differences(real_module, make_module(sys.argv[2]), "trt"))
    for each in OPERATIONS:
        found += plugin_differences(real_module, each)
    print(json.dumps(sorted(found)))
