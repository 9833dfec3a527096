"""The kinds of machine that a GPU test can run on, as pytest parameters. Python 3.8 imports this too."""

import importlib.util

import pytest

needs_extra = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("triton", "cuda"))), reason="needs a TensorRT extra"
)
DOUBLES = pytest.param("doubles", marks=needs_extra)
DRIVERS = [DOUBLES, pytest.param("real-driver", marks=pytest.mark.gpu)]
MACHINES = [*DRIVERS, pytest.param("real-tensorrt", marks=pytest.mark.tensorrt)]
