"""Triton works out a tensor's type afresh for every operation, which is a third of the interpreter's time.

These run Triton's own code once for each type, and remember the result.
"""

import contextlib
from unittest import mock

import triton.language as tl
from triton.runtime import interpreter

_init_block, _init_tensor, _get_np_dtype = (
    tl.block_type.__init__,
    tl.tensor.__init__,
    interpreter._get_np_dtype,
)
_blocks, _tensors, _np_dtypes = {}, {}, {}


@contextlib.contextmanager
def installed():
    with (
        mock.patch.object(tl.block_type, "__init__", _block),
        mock.patch.object(tl.tensor, "__init__", _tensor),
        mock.patch.object(interpreter, "_get_np_dtype", _np_dtype),
    ):
        yield


def _block(self, element_ty, shape):
    key = element_ty.name, *(getattr(size, "value", size) for size in shape)
    if key not in _blocks:
        _init_block(self, element_ty, shape)
        _blocks[key] = dict(vars(self))
    vars(self).update(_blocks[key])


def _tensor(self, handle, type):
    if type.name not in _tensors:
        _init_tensor(self, None, type)
        _tensors[type.name] = dict(vars(self))
    vars(self).update(_tensors[type.name], handle=handle)


def _np_dtype(dtype):
    if dtype.name not in _np_dtypes:
        _np_dtypes[dtype.name] = _get_np_dtype(dtype)
    return _np_dtypes[dtype.name]
