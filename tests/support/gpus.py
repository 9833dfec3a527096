"""The machines that GPU tests run on, and tiny engines for them. See docs/tensorrt-testing.md."""

import contextlib
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import doubles
import pytest


@dataclass(frozen=True)
class Machine:
    kind: str
    target: str
    arch: str
    folder: Path
    driver: object = None
    """The driver's double, if that is what runs."""

    def model(self, variant="llama", dtype="float16", ranks=1):
        """A checkpoint, its transformers model and its bundle, made once for all tests. Not to be changed."""
        return _exported(
            self.folder / f"{self.kind}-{self.target}-{self.arch}", self.target, variant, dtype, ranks
        )


@functools.cache
def _exported(folder, target, variant, dtype, ranks):
    import torch

    from enginebox.export import export

    from .checkpoints import save_checkpoint
    from .variants import VARIANTS

    folder = folder / f"{variant}-{dtype}-{ranks}"
    model_type, changes = VARIANTS[variant]
    model = save_checkpoint(folder / "checkpoint", model_type, getattr(torch, dtype), **changes)
    bundle = export(folder / "checkpoint", folder / "bundle", target=target, tensor_parallel_size=ranks)
    return SimpleNamespace(checkpoint=folder / "checkpoint", model=model, bundle=bundle)


@contextlib.contextmanager
def _without_engine_checks():
    """In Triton's interpreter a check takes seconds, so only its own tests pay for it."""
    with (
        mock.patch("enginebox.runtime.backends.tensorrt.loading.check_on_first_load"),
        mock.patch.dict(os.environ, ENGINEBOX_SKIP_ENGINE_CHECK="1"),
    ):
        yield


@contextlib.contextmanager
def machine(
    tmp_path_factory,
    kind="doubles",
    tensorrt="tensorrt",
    version=None,
    checks_engines=False,
    real_compiler=False,
    **card,
):
    """`card` and the rest describe the doubles. A real GPU that is asked for and missing fails the test."""
    from doubles import libcuda, trt_network

    from enginebox.trt_plugins import bindings, probe

    if kind == "doubles" and libcuda.is_real_driver_loaded():
        pytest.skip("this process has loaded the real driver; `-m gpu` tests on that")
    if kind != "doubles" and libcuda.is_loaded():
        pytest.fail("this process has loaded the driver's double; select only tests for a real GPU")

    folder = tmp_path_factory.getbasetemp() / "gpu"
    folder.mkdir(exist_ok=True)
    trt_network.violations.clear()
    replaced = doubles.installed(
        folder, card if kind == "doubles" else None, tensorrt, version, real_compiler
    )
    with (
        contextlib.nullcontext() if kind == "real-tensorrt" else replaced as driver,
        contextlib.nullcontext() if checks_engines or kind != "doubles" else _without_engine_checks(),
    ):
        gpu, targets = probe.find_gpu(), bindings.installed_targets()
        assert gpu or kind == "doubles", "no NVIDIA GPU was found"
        assert targets or not tensorrt, "no TensorRT is installed"
        yield Machine(kind, targets[0] if targets else None, gpu and gpu.arch, folder, driver)
    assert not trt_network.violations
