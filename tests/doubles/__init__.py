"""Doubles of the CUDA driver, NCCL and TensorRT. All else that a GPU bundle needs can run for real on them."""

import contextlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

_VARIABLE = "TEST_DOUBLES"
_TENSORRTS = ("tensorrt", "tensorrt_rtx")


@contextlib.contextmanager
def installed(folder, card=None, tensorrt=None, version=None, real_compiler=True):
    """In this process and in those that it starts. Yields the driver's double.

    `folder` must be the same for all that share cubins. `card` holds the arguments of a Driver; with None,
    the real driver is used. `tensorrt` names the module to stand in for; the other one is then hidden.
    Without `real_compiler`, a card comes with a double of Triton's compiler too.
    """
    settings = {
        "folder": str(folder),
        "card": card,
        "tensorrt": tensorrt,
        "version": version,
        "real_compiler": real_compiler,
    }
    here = Path(__file__).parent
    path = [str(here / "site"), str(here.parent), *filter(None, [os.getenv("PYTHONPATH")])]
    environment = {_VARIABLE: json.dumps(settings), "PYTHONPATH": os.pathsep.join(path)}
    with mock.patch.dict(os.environ, environment), contextlib.ExitStack() as undo:
        yield _install(undo, **settings)


def install_from_environment():
    if _VARIABLE in os.environ:
        _install(_for_good, **json.loads(os.environ[_VARIABLE]))


_for_good = contextlib.ExitStack()


def _install(undo, folder, card, tensorrt, version, real_compiler):
    driver = None
    if card is not None:
        from . import compiler, cubin_sources, cuda_driver, libcuda

        driver = cuda_driver.Driver(**card)
        libcuda.load(folder)
        cubin_sources.watch_compiler(folder)
        if not real_compiler:
            undo.enter_context(compiler.installed())
        undo.enter_context(mock.patch.object(libcuda, "plugged_in", driver))
        if len(driver.names) > 1:
            from . import nccl

            wheels = nccl.load(folder)
            sys.path.insert(0, wheels)
            undo.callback(sys.path.remove, wheels)

    for name in _TENSORRTS:
        undo.callback(_restore, name, sys.modules.get(name, _ABSENT))
        sys.modules[name] = None
    if tensorrt:
        from .trt_module import make_module

        sys.modules[tensorrt] = make_module(tensorrt, version, lazily=True)
    return driver


_ABSENT = object()


def _restore(name, module):
    if module is _ABSENT:
        del sys.modules[name]
    else:
        sys.modules[name] = module
