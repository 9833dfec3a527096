"""Reads a checkpoint's tensors one at a time, and keeps count of those that were used."""

from __future__ import annotations

import json
import math
import re
import zipfile
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import NDArray

from ..runtime.errors import EngineboxError
from ..runtime.util.tensor_names import plain_name

Array = NDArray[Any]

NUMPY_TYPES: dict[str, Any] = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}

_SAFETENSORS_TYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
}

# A mapped .bin keeps every page that was read, so it is mapped afresh after this much.
_MAPPED_BYTES_LIMIT = 64 << 20


class Tensors:
    def __init__(self, files: Iterable[Path]) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        self._used: set[str] = set()
        # One .bin at a time: one from before torch 1.6 is no zip file, and is read whole.
        self._load_bin = lru_cache(maxsize=1)(_load_bin)
        self._mapped_bytes = 0
        self._header = lru_cache(maxsize=None)(_safetensors_header)
        for file in files:
            for stored_name in self._names_in(file):
                name = plain_name(stored_name)
                if name in self._places:
                    other_file, other_name = self._places[name]
                    raise EngineboxError(
                        f"The checkpoint holds one tensor twice: {other_name} in {other_file.name} and "
                        f"{stored_name} in {file.name}. They may differ, and nothing says which is meant. "
                        "Download it again, or use another checkpoint."
                    )
                self._places[name] = file, stored_name

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def stored_names(self) -> dict[str, str]:
        return {name: stored_name for name, (_, stored_name) in self._places.items()}

    def shape(self, name: str) -> tuple[int, ...]:
        file, stored_name = self._place(name)
        if file.suffix == ".safetensors":
            return tuple(self._header(file)[0][stored_name]["shape"])
        return tuple(self._load_bin(file)[stored_name].shape)

    def is_uint8(self, name: str) -> bool:
        file, stored_name = self._place(name)
        if file.suffix == ".safetensors":
            return bool(self._header(file)[0][stored_name]["dtype"] == "U8")
        return str(self._load_bin(file)[stored_name].dtype) == "torch.uint8"

    def read(self, name: str, shape: tuple[int, ...] | None = None, index: int | None = None) -> Array:
        """With an `index`, reads only that slice of the first axis. `shape` is still the whole tensor's."""
        file, stored_name = self._place(name)
        if shape is not None and self.shape(name) != shape:
            raise EngineboxError(
                f"{stored_name} in {file.name} has shape {list(self.shape(name))}, but the config calls for "
                f"{list(shape)}. Check that the config belongs to these weights."
            )
        self._used.add(name)
        if file.suffix == ".safetensors":
            return _read_safetensor(file, stored_name, index, *self._header(file))
        return self._read_bin(file, stored_name, index)

    def read_floats(self, name: str, shape: tuple[int, ...], index: int | None = None) -> Array:
        tensor = self.read(name, shape, index)
        if tensor.dtype == np.float64:
            return tensor.astype(np.float32)
        if tensor.dtype.name not in NUMPY_TYPES:
            raise EngineboxError(
                f"{name} is stored as {tensor.dtype.name}, but the config has no quantization_config that "
                "says how to read it. Use the checkpoint's own config, or an unquantised checkpoint."
            )
        return tensor

    def read_columns(self, name: str, shape: tuple[int, int], start: int, stop: int) -> Array:
        """Some columns of a matrix of floats, without ever holding the rest."""
        columns = np.empty((shape[0], stop - start), self.read_floats(name, shape, index=0).dtype)
        file, stored_name = self._place(name)
        height = max(1, _MAPPED_BYTES_LIMIT // (shape[1] * columns.itemsize))
        for first in range(0, shape[0], height):
            band = slice(first, first + height)
            if file.suffix == ".safetensors":
                columns[band] = _mapped_safetensor(file, stored_name, *self._header(file))[band, start:stop]
            else:
                columns[band] = self._read_bin(file, stored_name, band)[:, start:stop]
        return columns

    def check_all_used(self, ignored: str) -> None:
        unused = [
            stored_name
            for name, (_, stored_name) in self._places.items()
            if name not in self._used and not re.fullmatch(ignored, name)
        ]
        if unused:
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise EngineboxError(
                f"The checkpoint has tensors that its config gives no use: {', '.join(unused[:3])}{more}. "
                "Without them the output could be wrong. Check that the config belongs to these weights; if it "
                "does, this variant of the model is not supported, so use another checkpoint."
            )

    def _place(self, name: str) -> tuple[Path, str]:
        if name not in self._places:
            raise EngineboxError(
                f"The checkpoint has no tensor {name}, which its config calls for. "
                "Download it again, or check that the config belongs to these weights."
            )
        return self._places[name]

    def _read_bin(self, file: Path, stored_name: str, index: int | slice | None) -> Array:
        if self._mapped_bytes > _MAPPED_BYTES_LIMIT:
            self._load_bin.cache_clear()
            self._mapped_bytes = 0
        whole = self._load_bin(file)[stored_name]
        tensor = _from_torch(whole if index is None else whole[index])
        if zipfile.is_zipfile(file):
            self._mapped_bytes += tensor.nbytes
        return tensor

    def _names_in(self, file: Path) -> list[str]:
        if file.suffix != ".safetensors":
            return list(self._load_bin(file))
        try:
            with safetensors.safe_open(file, "numpy") as opened:
                return list(opened.keys())
        except (OSError, safetensors.SafetensorError) as error:
            raise _damaged(file, error) from None


def _safetensors_header(file: Path) -> tuple[dict[str, Any], int]:
    """The table of tensors, which the library has checked by now, and where their data starts."""
    with file.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        return json.loads(opened.read(length)), opened.tell()


def _read_safetensor(
    file: Path, name: str, index: int | None, header: dict[str, Any], data_start: int
) -> Array:
    # Not through the library: it has no FP8 for NumPy, and holds each tensor twice while reading it.
    entry = header[name]
    if entry["dtype"] not in _SAFETENSORS_TYPES:
        raise EngineboxError(
            f"{name} in {file.name} is of type {entry['dtype']}. Use a checkpoint in another type."
        )
    kind, shape = np.dtype(_SAFETENSORS_TYPES[entry["dtype"]]), entry["shape"]
    offset = data_start + entry["data_offsets"][0]
    if index is not None:
        count, *shape = shape
        offset += range(count)[index] * math.prod(shape) * kind.itemsize
    return np.fromfile(file, kind, math.prod(shape), offset=offset).reshape(shape)


def _mapped_safetensor(file: Path, name: str, header: dict[str, Any], data_start: int) -> Array:
    """The pages that are read count as this process's memory until the array is dropped."""
    entry = header[name]
    offset = data_start + entry["data_offsets"][0]
    return np.memmap(file, _SAFETENSORS_TYPES[entry["dtype"]], "r", offset, tuple(entry["shape"]))


def _load_bin(file: Path) -> dict[str, Any]:
    try:
        import torch
    except ImportError:
        raise EngineboxError(
            f"Reading {file.name} needs torch. Install enginebox with the `torch` extra, or use safetensors."
        ) from None
    try:
        # weights_only: a pickle may not run code.
        state = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # unpickling can raise nearly anything
        raise _damaged(file, "it is cut off, or holds more than plain tensors") from error
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise _damaged(file, "it is not a table of named tensors")
    return state


def _from_torch(tensor: Any) -> Array:
    import torch

    type_name = str(tensor.dtype).removeprefix("torch.")
    raw = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    return raw.view(getattr(ml_dtypes, type_name, type_name)).reshape(tuple(tensor.shape))


def _damaged(file: Path, reason: object) -> EngineboxError:
    return EngineboxError(
        f"Cannot read {file}: {reason}. Download it again, with `hf download --force-download` or "
        "`git lfs pull`. If that changes nothing, use another checkpoint."
    )
