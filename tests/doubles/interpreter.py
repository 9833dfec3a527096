"""Runs one launch in Triton's interpreter, on raw addresses, with every access checked against the allocations.

TRITON_INTERPRET would stop the same process from compiling, so the interpreter is patched in for each launch.
"""

import collections
import contextlib
import dataclasses
import importlib
import itertools
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from . import interned_types

_ALIGNMENT = 16
# The interpreter holds these as unsigned integers, and neither multiplies nor rounds them as a GPU does.
_NARROW_FLOATS = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn}

traffic = collections.Counter()

_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)


def interpret(source, grid, raw_arguments, memory):
    kernel = getattr(importlib.import_module(source.module), source.symbol)
    types = {name: kind for name, kind in source.signature.items() if kind != "constexpr"}
    arguments = {name: tl.constexpr(value) for name, value in source.constants.items()}
    for (name, kind), raw in zip(types.items(), raw_arguments, strict=False):  # Triton's own come last
        dtype = tl.str_to_ty(kind, None)
        value = np.frombuffer(raw, interpreter._get_np_dtype(dtype)).copy()
        assert len(value) == 1 and not (name in source.aligned and value[0] % _ALIGNMENT), name
        arguments[name] = tl.tensor(interpreter.TensorHandle(value, dtype), dtype)

    with _interpreting(memory):
        _builder.set_grid_dim(*grid)
        # A GPU promises no order, and this is not the one that a kernel's author would assume.
        for program in itertools.product(*(reversed(range(size)) for size in grid)):
            _builder.set_grid_idx(*program)
            kernel(**arguments)


@contextlib.contextmanager
def _interpreting(memory):
    def checked(access):
        def within_bounds(pointers, *arguments):
            mask = arguments[0] if access is load else arguments[1]
            mask.data = mask.data.astype(bool)  # a compared scalar, once broadcast, has its operands' type
            touched = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
            if touched.size:
                first, width = int(touched.min()), pointers.get_element_ty().primitive_bitwidth // 8
                assert memory.holds(first, int(touched.max()) - first + width), "out of bounds"
                traffic["bytes read" if access is load else "bytes written"] += touched.size * width
            return access(pointers, *arguments)

        return within_bounds

    load, store = _builder.create_masked_load, _builder.create_masked_store
    overrides = {
        "create_masked_load": checked(load),
        "create_masked_store": checked(store),
        "cast_impl": _converted,
        "create_fp_to_fp": lambda source, dtype, rounding: _converted(source, dtype),
        "create_dot": _dot,
        "create_inline_asm": _instruction,
    }
    with (
        mock.patch.multiple(_builder, **overrides),
        mock.patch.object(JITFunction, "__call__", _call),
        interned_types.installed(),
        np.errstate(all="ignore"),
    ):
        scope = interpreter._patch_lang(_uses_the_language)
        try:
            yield
        finally:
            scope.restore()


def _uses_the_language():
    """The interpreter patches those of Triton's modules that it finds among a function's globals."""


core = tl.core
_rewritten = {}


def _call(function, *arguments, **named):
    if function.fn not in _rewritten:
        _rewritten[function.fn] = interpreter.FunctionRewriter(function.fn).rewrite_ast()
    return _rewritten[function.fn](*arguments, **named)


def _numbers(handle):
    narrow = _NARROW_FLOATS.get(handle.dtype.scalar.name)
    return handle.data.view(narrow).astype(np.float32) if narrow else handle.data


def _converted(source, dtype):
    stored = interpreter._get_np_dtype(dtype)
    values = _numbers(source).astype(_NARROW_FLOATS.get(dtype.scalar.name, stored))
    return interpreter.TensorHandle(values.view(stored), dtype.scalar)


def _dot(left, right, addend, *precision):
    product = _numbers(left).astype(np.float32) @ _numbers(right).astype(np.float32)
    return interpreter.TensorHandle(product + addend.data, addend.dtype.scalar)


def _paired_multiply_add(kind):
    def run(*words):
        left, right, addend = (each.view(kind).astype(np.float64) for each in words)
        return (left * right + addend).astype(kind).view(np.int32)

    return run


def _bitwise(table):
    """As PTX defines lop3: the table has a bit for each combination of the operands' bits."""

    def run(*words):
        result = np.zeros_like(words[0])
        for row, bits in enumerate(itertools.product((False, True), repeat=3)):
            if table >> row & 1:
                result |= np.bitwise_and.reduce(
                    [w if bit else ~w for w, bit in zip(words, bits, strict=True)]
                )
        return result

    return run


_INSTRUCTIONS = {
    "fma.rn.f16x2 $0, $1, $2, $3;": _paired_multiply_add(np.float16),
    "fma.rn.bf16x2 $0, $1, $2, $3;": _paired_multiply_add(ml_dtypes.bfloat16),
    "lop3.b32 $0, $1, $2, $3, 0xEA;": _bitwise(0xEA),
}


def _instruction(ptx, constraints, operands, *details):
    """The interpreter has no inline PTX, so the few instructions that our kernels use are worked out here."""
    words = [np.ascontiguousarray(operand.data, np.int32) for operand in operands]
    result = interpreter.TensorHandle(_INSTRUCTIONS[ptx](*words), tl.int32)
    return SimpleNamespace(get_result=lambda index: result)
